"""KV events: a router that follows them knows exactly what a request would hit."""

import random
from collections import deque

import msgspec
import pytest
import zmq

from outrider.engine.config.engine_config import EngineConfig, ModelSource
from outrider.engine.config.options import parse_options
from outrider.engine.config.parallel import SCHEDULER, TARGET, ActorId
from outrider.engine.messages import Submit
from outrider.engine.requests.types import Request, Sampling
from outrider.engine.role import Epoch, RoleContext
from outrider.engine.scheduling.kv_cache.publisher import EventPublisher
from outrider.engine.scheduling.scheduler import Scheduler
from outrider.engine.scheduling.sequence import Sequence
from outrider.engine.supervision.board import StatusBoard
from outrider.models.errors import StartupError
from tests.support.fake_device import BLOCK, FakeDevice, fake_spec
from tests.support.servers import free_port

ON = {"enable_kv_cache_events": True}


class Engine:
    def __init__(self, events, seed=0, dp_rank=0):
        options = parse_options({"model": "m", "block_size": BLOCK, "max_num_seqs": 4, "kv_events_config": events})
        source = ModelSource(fake_spec(), None, 40)
        config = EngineConfig(options, source, None, "cpu", "float32", 16, 2, (), frozenset(), "")
        self.plans, self.rng = deque(), random.Random(seed)
        context = RoleContext(ActorId(SCHEDULER, dp_rank), self._send, StatusBoard())
        self.scheduler = Scheduler(config, context)
        self.start(1)

    def _send(self, to, message):
        if to.role == TARGET:
            self.plans.append(message)

    def start(self, epoch):
        self.plans.clear()
        self.device = FakeDevice(self.rng, self.scheduler.config)
        self.scheduler.start(Epoch(epoch, 14))

    def submit(self, request):
        self.scheduler.deliver(Submit(self.scheduler.epoch, request, "client"))

    def step(self):
        if self.plans:
            self.scheduler.deliver(self.device.run(self.plans.popleft()))
        self.scheduler.tick()


@pytest.mark.parametrize("seed", range(30))
def test_a_follower_holds_the_blocks_that_can_be_hit(seed, monkeypatch, tmp_path):
    tokens_by_hash, held = {None: []}, set()

    def follow(_, events):
        for event in msgspec.to_builtins(events):
            if event["type"] == "AllBlocksCleared":
                held.clear()
            elif event["type"] == "BlockRemoved":
                for each in event["block_hashes"]:
                    held.remove(each)
            else:
                before = tokens_by_hash[event["parent_block_hash"]]
                assert len(event["token_ids"]) == BLOCK * len(event["block_hashes"])
                for index, each in enumerate(event["block_hashes"], 1):
                    assert each not in held
                    tokens_by_hash[each] = before + event["token_ids"][: index * BLOCK]
                    held.add(each)

    def hash_of(tokens, cache_salt):
        salt = scheduler._prefix_cache.resets.salt_for(cache_salt)
        sequence = Sequence(Request("", tokens, 99, Sampling(0)), BLOCK, False, "", salt)
        return sequence.hash_blocks(len(tokens) // BLOCK)[-1]

    monkeypatch.setattr(EventPublisher, "publish", follow)
    engine = Engine(ON | {"endpoint": f"ipc://{tmp_path}/e"}, seed)
    rng, scheduler, largest = engine.rng, engine.scheduler, 0
    for turn in range(150):
        if rng.random() < 0.15:
            prompt = [1] * rng.randrange(14) + rng.choices([1, 2], k=rng.randint(1, 6))
            engine.submit(Request(str(turn), prompt, rng.randint(21, 30), Sampling(0), cache_salt=rng.choice("ab")))
        if rng.random() < 0.02:
            scheduler.reset_prefix_cache(rng.choice(["", "a"]))
        if rng.random() < 0.01:
            engine.start(scheduler.epoch + 1)
        engine.step()
        prefixes = {tuple(tokens) for tokens in tokens_by_hash.values() if tokens}
        digests = {hash_of(list(tokens), salt) for tokens in prefixes for salt in "ab"}
        assert held == {int.from_bytes(each[-8:], "big") for each in digests & scheduler._pool._by_hash.keys()}
        largest = max(largest, len(held))
    assert largest > 4


def test_the_wire_format_and_a_replay(tmp_path):
    with zmq.Context() as context, context.socket(zmq.SUB) as router, context.socket(zmq.DEALER) as asker:
        router.rcvtimeo = asker.rcvtimeo = 20_000
        router.bind(f"tcp://127.0.0.1:{(port := free_port())}")
        router.subscribe("kv@")
        places = {"endpoint": f"tcp://127.0.0.1:{port - 1}", "replay_endpoint": f"ipc://{tmp_path}/r"}
        engine = Engine(ON | places | {"topic": "kv@pod@m"}, dp_rank=1)
        # A publisher drops what it sends before the subscription has arrived.
        while not router.poll(50):
            engine.start(engine.scheduler.epoch + 1)
            engine.step()
        engine.submit(Request("a", [7] * 9, 10, Sampling(0)))
        engine.step()
        engine.step()
        while b"BlockStored" not in (frames := router.recv_multipart())[2]:
            assert msgspec.msgpack.decode(frames[2])[1] == [{"type": "AllBlocksCleared"}]
        _, [event], dp_rank = msgspec.msgpack.decode(frames[2])
        assert (frames[0], dp_rank, len(event.pop("block_hashes"))) == (b"kv@pod@m", 1, 2)
        assert event == {
            **{"type": "BlockStored", "parent_block_hash": None, "token_ids": [7] * 8, "block_size": BLOCK},
            **{"lora_id": None, "medium": "GPU", "lora_name": None},
        }

        asker.connect(f"ipc://{tmp_path}/r_dp1")
        asker.send_multipart([b"nonsense"])
        asker.send_multipart([b"", frames[1]])
        assert [asker.recv_multipart() for _ in range(2)] == [[b"", *frames], [b"", b"", b"\xff" * 8, b""]]


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (ON | {"endpoint": "router:5557"}, "endpoint: must be tcp://HOST:PORT"),
        (ON | {"replay_endpoint": "tcp://*:70000"}, "replay_endpoint: must be tcp://HOST:PORT"),
        (ON | {"endpoint": "ipc:///no/such/folder/e"}, "kv_events_config.endpoint: cannot use"),
        ({"topic": "kv@"}, "enable_kv_cache_events: is missing"),
    ],
)
def test_a_bad_config_is_named(events, message):
    with pytest.raises(StartupError, match=message):
        Engine(events)
