"""The side channel between engines' KV-transfer actors: TCP with CURVE. An engine's id is its public key."""

import os
import socket
import weakref
from contextlib import suppress
from typing import NamedTuple

import msgspec
import zmq
from zmq.utils import z85

from ..engine.messages import Message
from ..engine.requests.types import KVSource
from ..engine.transfer.messages import PeerGone, PeerMessage
from ..engine.transfer.protocol import LeaseReply, LeaseRequest
from ..models.errors import StartupError
from .channel import connect_securely, listen_securely

HOST_VARIABLE, PORT_VARIABLE = "VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT"
_USUAL_PORT = 5600
_MAX_PEERS = 256
_LONGEST_ASK_BYTES, _LONGEST_ANSWER_BYTES = 2**12, 2**26


class _Connection(NamedTuple):
    socket: "zmq.Socket[bytes]"
    monitor: "zmq.Socket[bytes]"

    def close(self) -> None:
        # First: an event for a closed monitor blocks the I/O thread for ever, and with it every socket of the process.
        self.socket.disable_monitor()
        for each in self:
            each.close(0)


def _close_all(connections: dict[str, _Connection]) -> None:
    for connection in connections.values():
        connection.close()


def _new_socket(kind: int, longest_bytes: int) -> "zmq.Socket[bytes]":
    made: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    made.setsockopt(zmq.LINGER, 0)
    made.setsockopt(zmq.MAXMSGSIZE, longest_bytes)
    # A burst of requests must not lose its tail.
    made.set_hwm(100_000)
    return made


class SideChannel:
    """Only a prefill engine listens. Replies go back on the decode engine's own connection."""

    def __init__(self, beside: "zmq.Socket[bytes]") -> None:
        """`receive` also returns when the socket `beside` has a message."""
        self._listener: zmq.Socket[bytes] | None = None
        self._connections: dict[str, _Connection] = {}  # least recently used first
        # Not at exit, when another thread may still use them.
        weakref.finalize(self, _close_all, self._connections).atexit = False
        self._gone: list[str] = []
        self._poller = zmq.Poller()
        self._poller.register(beside, zmq.POLLIN)

    def listen(self, node_address: str, dp_rank: int) -> KVSource:
        host, port = os.environ.get(HOST_VARIABLE) or node_address, os.environ.get(PORT_VARIABLE)
        listener = _new_socket(zmq.ROUTER, _LONGEST_ASK_BYTES)
        try:
            # IPv4 first. Decode engines accept only addresses, since a client supplies the value.
            host = str(min(socket.getaddrinfo(host, None), key=lambda each: each[0])[4][0])
            wanted = int(port or _USUAL_PORT) + dp_rank
            if not 0 < wanted < 2**16:
                raise ValueError("no such port")
            try:
                bound, key = listen_securely(listener, host, wanted)
            except zmq.ZMQError:
                if port:
                    raise
                bound, key = listen_securely(listener, host)
        except (OSError, ValueError, zmq.ZMQError) as error:
            listener.close()
            raise StartupError(
                f"the KV side channel cannot listen on {host!r}, port {port or _USUAL_PORT!r} + {dp_rank} ({error}). "
                f"Correct {HOST_VARIABLE} or {PORT_VARIABLE}."
            ) from None
        self._listener = listener
        self._poller.register(listener, zmq.POLLIN)
        return KVSource(z85.decode(key).hex(), node_address if host in ("0.0.0.0", "::") else host, bound)

    def send(self, to: str, body: LeaseRequest | LeaseReply) -> None:
        """A message that cannot be sent is dropped, and its request times out."""
        with suppress(zmq.Again):
            if isinstance(body, LeaseRequest):
                self._connection_to(to).socket.send(msgspec.msgpack.encode(body), zmq.NOBLOCK)
            elif self._listener:
                self._listener.send_multipart([bytes.fromhex(to), msgspec.msgpack.encode(body)], zmq.NOBLOCK)

    def _connection_to(self, peer: str) -> _Connection:
        if (connection := self._connections.pop(peer, None)) is None:
            if len(self._connections) >= _MAX_PEERS:
                self._disconnect(next(iter(self._connections)))
            dealer, (place, engine_id) = _new_socket(zmq.DEALER, _LONGEST_ANSWER_BYTES), peer.split(" ")
            connection = _Connection(
                dealer, dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
            )
            connect_securely(dealer, f"tcp://{place}", z85.encode(bytes.fromhex(engine_id)))
            for each in connection:
                self._poller.register(each, zmq.POLLIN)
        self._connections[peer] = connection
        return connection

    def _disconnect(self, peer: str) -> None:
        connection = self._connections.pop(peer)
        for each in connection:
            self._poller.unregister(each)
        connection.close()
        self._gone.append(peer)

    def receive(self, epoch: int, timeout_s: float) -> list[Message]:
        ready, messages = dict(self._poller.poll(int(timeout_s * 1000))), list[Message]()
        while self._listener and self._listener.poll(0):
            identity, *_, text = self._listener.recv_multipart()
            with suppress(msgspec.DecodeError, ValueError):
                messages.append(PeerMessage(epoch, msgspec.msgpack.decode(text, type=LeaseRequest), identity.hex()))
        for peer, connection in list(self._connections.items()):
            while connection.socket in ready and connection.socket.poll(0):
                with suppress(msgspec.DecodeError, ValueError):
                    messages.append(
                        PeerMessage(epoch, msgspec.msgpack.decode(connection.socket.recv(), type=LeaseReply))
                    )
            if connection.monitor in ready:
                self._disconnect(peer)
        gone, self._gone = self._gone, []
        return messages + [PeerGone(epoch, peer) for peer in gone]
