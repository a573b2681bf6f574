"""Sends two messages to the WebSocket at a URL, and prints the answers."""

import sys

from websockets.sync.client import connect

with connect(sys.argv[1].replace("http", "ws", 1), proxy=None) as socket:
    for message in ["one", "two" * 100_000]:
        socket.send(message)
        answer = socket.recv()
        print(answer[:3], len(answer))
