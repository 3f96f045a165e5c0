"""Publishes KV events over ZeroMQ, in the wire format of vLLM 0.26."""

import threading
import time
from collections import deque
from itertools import count

import msgspec
import zmq

from ....models.errors import StartupError
from ...config.kv_events import KVEventsOptions, endpoint_of

_NUMBER_BYTES = 8
_END_OF_REPLAY = b"\xff" * _NUMBER_BYTES
# Only subscriptions and replay requests come in.
_MAX_REQUEST_BYTES = 8192


class BlockStored(msgspec.Struct, tag=True):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: None = None
    medium: str = "GPU"  # the tier that a step reads, on any device
    lora_name: None = None


class BlockRemoved(msgspec.Struct, tag=True):
    block_hashes: list[int]
    medium: str = "GPU"


class AllBlocksCleared(msgspec.Struct, tag=True):
    pass


KVEvent = BlockStored | BlockRemoved | AllBlocksCleared


def _open(kind: int, endpoint: str, key: str, max_queued: int) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.SNDHWM, max_queued)
    socket.setsockopt(zmq.MAXMSGSIZE, _MAX_REQUEST_BYTES)
    socket.setsockopt(zmq.IPV6, "[" in endpoint)
    # vLLM's rule: a publisher connects to a named host, and listens on a wildcard or a path.
    listens = kind == zmq.ROUTER or endpoint.startswith(("ipc://", "tcp://*:", "tcp://[::]:"))
    try:
        (socket.bind if listens else socket.connect)(endpoint)
    except zmq.ZMQError as error:
        socket.close()
        raise StartupError(
            f"option kv_events_config.{key}: cannot use {endpoint} ({error}). Engines on one host need one each."
        ) from None
    return socket


class EventPublisher:
    """It never blocks. A subscriber that falls behind loses batches, and sees that by their numbers."""

    def __init__(self, options: KVEventsOptions, dp_rank: int) -> None:
        self._dp_rank, self._topic, self._numbers = dp_rank, options.topic.encode(), count()
        self._socket = _open(zmq.PUB, endpoint_of(options.endpoint, dp_rank), "endpoint", options.hwm)
        self._recent: deque[tuple[bytes, bytes]] = deque(maxlen=options.buffer_steps if options.replay_endpoint else 0)
        if options.replay_endpoint:
            endpoint = endpoint_of(options.replay_endpoint, dp_rank)
            replays = _open(zmq.ROUTER, endpoint, "replay_endpoint", options.buffer_steps + 1)
            threading.Thread(target=self._answer_replays, args=(replays,), name="kv-replay", daemon=True).start()

    def publish(self, events: list[KVEvent]) -> None:
        number = next(self._numbers).to_bytes(_NUMBER_BYTES, "big")
        payload = msgspec.msgpack.encode((time.time(), events, self._dp_rank))
        self._recent.append((number, payload))
        self._socket.send_multipart((self._topic, number, payload))

    def _answer_replays(self, socket: "zmq.Socket[bytes]") -> None:
        while True:
            client, *request = socket.recv_multipart()
            if len(request) != 2 or len(first := request[1]) != _NUMBER_BYTES:
                continue
            for number, payload in list(self._recent):
                if number >= first:
                    socket.send_multipart((client, b"", self._topic, number, payload))
            socket.send_multipart((client, b"", b"", _END_OF_REPLAY, b""))
