"""Offers the kubelet four cards, and hands them out as their maker's plugin does by default.

Usage: device_plugin.py nvidia|amd

NVIDIA's only sets NVIDIA_VISIBLE_DEVICES, which means nothing to any runtime but nvidia-runtime.
AMD's names /dev/kfd and two nodes for each card, which are all /dev/zero here.
The messages are those of the kubelet's deviceplugin/v1beta1. They are so few and so short that they
are encoded here, which saves a protobuf compiler.
"""

import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
from add_devices import CARDS, VARIABLE

FOLDER = "unix:///var/lib/kubelet/device-plugins"
MAKER = sys.argv[1]
SOCKET = f"{MAKER}.sock"


def field(number: int, value: bytes | str) -> bytes:
    data = value.encode() if isinstance(value, str) else value
    high, low = divmod(len(data), 128)
    length = [low | 128, high] if high else [low]
    return bytes([number << 3 | 2, *length]) + data


def items(message: bytes) -> Iterator[bytes]:
    """The values of a message that has one repeated field."""
    while message:
        end = 2 + message[1]
        yield message[2:end]
        message = message[end:]


def list_and_watch(_request: bytes, _context: object) -> Iterator[bytes]:
    yield b"".join(field(1, field(1, card) + field(2, "Healthy")) for card in CARDS)
    threading.Event().wait()


def by_variable(cards: list[bytes]) -> bytes:
    return field(1, field(1, VARIABLE) + field(2, b",".join(cards)))


def by_nodes(cards: list[bytes]) -> bytes:
    paths = ["/dev/kfd"]
    for number in (CARDS.index(card.decode()) for card in cards):
        paths += [f"/dev/dri/card{number + 1}", f"/dev/dri/renderD{number + 128}"]
    specs = (field(1, it) + field(2, "/dev/zero") + field(3, "rw") for it in paths)
    return b"".join(field(3, spec) for spec in specs)


def allocate(request: bytes, _context: object) -> bytes:
    give = by_nodes if MAKER == "amd" else by_variable
    return b"".join(field(1, give(list(items(it)))) for it in items(request))


def main() -> None:
    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
    }
    service = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
    server = grpc.server(ThreadPoolExecutor(4), [service])
    server.add_insecure_port(f"{FOLDER}/{SOCKET}")
    server.start()
    with grpc.insecure_channel(f"{FOLDER}/kubelet.sock") as kubelet:
        request = field(1, "v1beta1") + field(2, SOCKET) + field(3, f"{MAKER}.com/gpu")
        kubelet.unary_unary("/v1beta1.Registration/Register")(
            request, wait_for_ready=True
        )
    server.wait_for_termination()


if __name__ == "__main__":
    main()
