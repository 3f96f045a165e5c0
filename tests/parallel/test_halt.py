"""How long the actor pool waits for a rank to stop, on a fake clock."""

import asyncio
from types import SimpleNamespace

import pytest

from outrider.actors.supervision.pool import actor_pool
from outrider.engine.config.options import parse_options
from outrider.engine.config.parallel import TARGET, ActorId
from tests.simulation.actor_pool import FakeActor
from tests.simulation.loop import VirtualLoop


@pytest.mark.parametrize(
    ("load_s", "abort_s", "is_kept", "waited_s"),
    [(2, 9, True, 9), (2, 11, False, 10), (200, 45, True, 45), (200, 3600, False, 200)],
)
def test_a_slow_abort_is_waited_for_as_long_as_a_load_would_take(monkeypatch, load_s, abort_s, is_kept, waited_s):
    killed, context = [], SimpleNamespace(get_node_id=lambda: "node")
    monkeypatch.setattr(actor_pool, "ray", SimpleNamespace(kill=killed.append, get_runtime_context=lambda: context))
    monkeypatch.setattr(actor_pool, "SocketFolder", lambda: None)

    async def scenario():
        pool, rank = actor_pool.ActorPool(parse_options({"model": "m"}), False, ""), ActorId(TARGET)
        pool._actors[rank] = FakeActor(SimpleNamespace(halt=lambda: asyncio.sleep(abort_s, True)))
        pool._footprints[rank], pool._load_times_s[rank] = None, load_s
        await pool.halt(range(1))
        return asyncio.get_running_loop().time()

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        assert (runner.run(scenario()), not killed) == (pytest.approx(waited_s), is_kept)
