"""One-way message channels: a Unix socket in a private folder within a host, CURVE-protected TCP between hosts."""

import time
from pathlib import Path
from typing import NamedTuple

import msgspec
import zmq

from ..engine.capture.messages import CaptureMessage
from ..engine.messages import Message, RequestMessage, StepMessage
from ..engine.transfer.messages import FetchMessage, LeaseMessage

# Minutes of steps. A peer this far behind has long since failed its health check.
_MAX_QUEUED_MESSAGES = 100_000
# More than the most DP groups, since the coordinator writes to all of them in each step.
_MAX_PEERS = 512
_encoder = msgspec.msgpack.Encoder()
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(
    RequestMessage | StepMessage | LeaseMessage | FetchMessage | CaptureMessage
)


class Address(NamedTuple):
    node_id: str
    local: str
    network: str

    def seen_from(self, node_id: str) -> str:
        return self.local if node_id == self.node_id else self.network


def listen_securely(socket: "zmq.Socket[bytes]", host: str, port: int = 0) -> tuple[int, bytes]:
    """Returns the port, and the key that a sender must know."""
    public_key, secret_key = zmq.curve_keypair()
    socket.setsockopt(zmq.CURVE_SERVER, 1)
    socket.setsockopt(zmq.CURVE_SECRETKEY, secret_key)
    socket.setsockopt(zmq.IPV6, ":" in host)
    socket.bind(f"{_url(host)}:{port or '*'}")
    return int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]), public_key


def connect_securely(socket: "zmq.Socket[bytes]", url: str, server_key: bytes) -> None:
    public_key, secret_key = zmq.curve_keypair()
    socket.setsockopt(zmq.CURVE_SERVERKEY, server_key)
    socket.setsockopt(zmq.CURVE_PUBLICKEY, public_key)
    socket.setsockopt(zmq.CURVE_SECRETKEY, secret_key)
    socket.setsockopt(zmq.IPV6, "[" in url)
    socket.connect(url)


def _url(host: str) -> str:
    return f"tcp://[{host}]" if ":" in host else f"tcp://{host}"


class Inbox:
    def __init__(self, path: Path) -> None:
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PULL)
        self.socket.setsockopt(zmq.LINGER, 0)
        self.local_address = f"ipc://{path}"
        self.socket.bind(self.local_address)

    def open_to_network(self, host: str) -> str:
        """An address for other hosts. It holds the key that a sender must know, so it travels only through Ray."""
        # Socket options apply to later binds only; the Unix socket stays plain.
        port, key = listen_securely(self.socket, host)
        return f"{_url(host)}:{port} {key.decode()}"

    def receive(self, timeout_s: float = 0) -> list[Message]:
        """All waiting messages, after waiting up to `timeout_s` for the first."""
        messages = []
        if timeout_s:
            self.socket.poll(int(timeout_s * 1000))
        while int(self.socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN:
            messages.append(_decoder.decode(self.socket.recv()))
        return messages

    def close(self) -> None:
        self.socket.close()


class Outbox:
    """Sends without blocking, in order for each address."""

    def __init__(self) -> None:
        self._sockets: dict[str, zmq.Socket[bytes]] = {}  # least recently used first
        self._used_s: dict[str, float] = {}

    def send(self, address: str, message: Message) -> bool:
        """False if the peer is too far behind to take it. What is queued for that peer stays."""
        socket = self._sockets.pop(address) if address in self._sockets else self._connect(address)
        self._sockets[address], self._used_s[address] = socket, time.monotonic()
        try:
            socket.send(_encoder.encode(message), zmq.NOBLOCK)
        except zmq.Again:
            return False
        return True

    def _connect(self, address: str) -> "zmq.Socket[bytes]":
        if len(self._sockets) >= _MAX_PEERS:
            self.forget(next(iter(self._sockets)))
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PUSH)
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.SNDHWM, _MAX_QUEUED_MESSAGES)
        if address.startswith("tcp://"):
            url, server_key = address.split(" ")
            connect_securely(socket, url, server_key.encode())
        else:
            socket.connect(address)
        return socket

    def forget(self, address: str) -> None:
        if address in self._sockets:
            self._sockets.pop(address).close()
            del self._used_s[address]

    def forget_unused(self, for_s: float) -> None:
        while self._sockets and time.monotonic() - self._used_s[oldest := next(iter(self._sockets))] > for_s:
            self.forget(oldest)

    def close(self) -> None:
        for address in list(self._sockets):
            self.forget(address)
