"""Servers for a container: HTTP with a stream of events on port 8000, and WebSockets on 8001."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from websockets.sync.server import serve


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(302 if self.path == "/old" else 200)
        self.send_header("Location", "/new")
        self.send_header("Set-Cookie", "a=b")
        if self.path != "/events":
            self.end_headers()
            self.wfile.write(
                json.dumps([self.path, self.headers["Authorization"]]).encode()
            )
            return
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        # It never ends, so a proxy that waits for the end passes nothing on.
        for number in range(10**9):
            self.wfile.write(f"data: {number}\n\n".encode())
            time.sleep(0.2)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)


def shout(socket):
    for message in socket:
        socket.send(message.upper())


web = ThreadingHTTPServer(("127.0.0.1", 8000), Handler)
threading.Thread(target=web.serve_forever).start()
with serve(shout, "0.0.0.0", 8001) as sockets:
    print("serving", flush=True)
    sockets.serve_forever()
