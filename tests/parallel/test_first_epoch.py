"""The actor pool connects the ranks before it sizes the KV cache, and starts them in that same epoch."""

import asyncio
from types import SimpleNamespace

from outrider.actors.channel import Address
from outrider.actors.supervision.pool import actor_pool
from outrider.actors.supervision.watchdog import Member
from outrider.engine.balancing.expert_map import ExpertMap
from outrider.engine.config.engine_config import EngineConfig, ModelSource
from outrider.engine.config.options import parse_options
from outrider.engine.config.parallel import TARGET
from outrider.engine.role import MemoryFootprint
from tests.simulation.actor_pool import FakeActor
from tests.support.fake_device import fake_spec

GIB = 2**30


def test_the_kv_cache_leaves_room_for_the_largest_connection(monkeypatch):
    context = SimpleNamespace(get_node_id=lambda: "node")
    monkeypatch.setattr(actor_pool, "ray", SimpleNamespace(get_runtime_context=lambda: context))
    monkeypatch.setattr(actor_pool, "SocketFolder", lambda: SimpleNamespace(path=""))
    options, epochs = parse_options({"model": "m", "tensor_parallel_size": 2}), []
    pool = actor_pool.ActorPool(options, True, "")
    pool._configs.by_node["node"] = EngineConfig(
        options, ModelSource(fake_spec(), None, 16), None, "cuda", "", 256, 2, (), (), ""
    )

    def body(actor_id):
        footprint = (
            MemoryFootprint(50 * GIB, GIB, 49 * GIB, 100 * GIB, str(actor_id)) if actor_id.role == TARGET else None
        )
        return SimpleNamespace(
            load=lambda _: asyncio.sleep(0, footprint),
            connect=lambda epoch: epochs.append(epoch) or asyncio.sleep(0, (1 + 2 * actor_id.tp_rank) * GIB),
            start=lambda epoch, _: epochs.append(epoch) or asyncio.sleep(0),
        )

    for actor_id in options.actor_ids:
        actor = pool._actors[actor_id] = FakeActor(body(actor_id))
        pool.members[actor_id] = Member(actor, SimpleNamespace(address=Address("node", "", "")))

    async def two_epochs():
        await pool.load(range(1))
        return [await pool.start(range(1), 0, ExpertMap()) for _ in range(2)]

    first, second = asyncio.run(two_epochs())
    # 90% of the GPU, less the weights, the CUDA context and rank 1's connection.
    assert pool.num_blocks == epochs[-1].num_blocks == 90 - 50 - 1 - 3
    assert epochs[0].number == first != second
