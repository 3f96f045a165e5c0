"""EPLB's policy, and ranks whose experts move between two steps."""

import os

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from outrider.engine import StartupError
from outrider.engine.balancing.expert_map import MAX_MOVES, ExpertMap
from outrider.engine.balancing.policy import imbalance, rebalanced
from outrider.engine.config.options import parse_options
from outrider.engine.config.parallel import TARGET
from outrider.engine.messages import UseExperts
from outrider.engine.startup.resolve import resolve
from outrider.kernels.moe.expert_slots import SlotTable, to_slots_torch, to_slots_triton
from outrider.models.parallel.sharding import Shard
from tests.parallel.test_pipeline import saved  # noqa: F401
from tests.parallel.test_shards import save
from tests.support.engines import generate_counted, imitate_graphs, make_llm, mixed_batch, tokens_of
from tests.support.tensors import DEVICE, ints
from tests.support.threaded import EPOCH, SYMMETRIC, eplb, ids_of, layout, threaded


def first_placement(count, num_ranks, num_redundant):
    shard = Shard(ep_size=num_ranks, num_redundant=num_redundant)
    return [expert for rank in range(num_ranks) for expert in shard.first_experts(count, rank)]


def settle(placement, loads, num_ranks):
    while (wanted := rebalanced(placement, loads, num_ranks, MAX_MOVES)) != placement:
        assert (np.reshape(wanted, (num_ranks, -1)) != np.reshape(placement, (num_ranks, -1))).sum(1).max() <= MAX_MOVES
        assert set(wanted) == set(range(len(loads)))
        assert imbalance(wanted, loads, num_ranks) <= imbalance(placement, loads, num_ranks)
        placement = wanted
    return placement


@pytest.mark.parametrize(
    ("count", "num_ranks", "num_redundant"), [(32, 4, 4), (128, 8, 8), (256, 16, 16), (256, 32, 32)]
)
@pytest.mark.parametrize("seed", range(3))
def test_a_skewed_load_is_evened_out(count, num_ranks, num_redundant, seed):
    loads = np.random.default_rng(seed).permutation(1e4 / np.arange(1, count + 1) ** 0.8).round()
    placement = first_placement(count, num_ranks, num_redundant)
    assert (
        imbalance(placement, loads, num_ranks) > 1.2 > imbalance(settle(placement, loads, num_ranks), loads, num_ranks)
    )


def test_without_copies_the_hottest_expert_ends_among_the_coldest():
    loads = (1e4 / np.arange(1, 129) ** 0.8).round()
    best = (loads[0] + loads[-15:].sum()) / (loads.sum() / 8)
    assert imbalance(settle(first_placement(128, 8, 0), loads, 8), loads, 8) < 1.02 * best


def test_copies_go_from_an_expert_that_has_cooled_to_one_that_is_hot():
    placement = first_placement(16, 4, 4)
    for hot in (3, 12):
        loads = np.where(np.arange(16) == hot, 60, 1)
        placement = settle(placement, loads, 4)
        assert placement.count(hot) >= 4 and imbalance(placement, loads, 4) < 1.1


@pytest.mark.parametrize("loads", [[0] * 8, [100, 101, 99, 100, 102, 100, 98, 100]])
def test_nothing_moves_for_a_load_that_is_even(loads):
    assert rebalanced([*range(8)], np.array(loads), 4, MAX_MOVES) == [*range(8)]


@pytest.mark.parametrize("to_slots", [to_slots_triton, to_slots_torch], ids=["kernel", "twin"])
def test_rows_take_turns_among_an_experts_copies_and_are_counted(to_slots):
    """The slots hold the experts 0, 1, 2 and 0. Id 3 is an identity's, and -1 a padding row's."""
    table = SlotTable(ints([0, 3, 1, 2]), ints([0, 2, 3, 4]), torch.full((3,), 2**40, device=DEVICE))
    topk_ids = ints([[0, 1], [2, 0], [3, 0], [-1, -1]] * 40)
    assert to_slots(topk_ids, table, 1).tolist() == [[3, 1], [2, 0], [-1, 3], [-1, -1]] * 40
    assert (table.loads - 2**40).tolist() == [120, 40, 40]


def ranks_of(engine):
    return [role for actor_id, role in engine.roles.items() if actor_id.role == TARGET]


def shuffled(engine, version):
    layers, chance = {}, np.random.default_rng(version)
    for rank in ranks_of(engine):
        layers |= rank.experts.read_loads()
    return ExpertMap(version, {name: chance.permutation(each.placement).tolist() for name, each in layers.items()})


def assert_moves_change_nothing(model, drafter, **options):
    batch, sizes = mixed_batch(4, 40), {name: each for name, each in options.items() if "parallel" in name}
    others = {name: each for name, each in options.items() if name in ("quantization", "load_format")}
    results, alone = generate_counted(make_llm(model, drafter, async_scheduling=False, device="cpu", **others), *batch)
    with threaded(model, drafter, async_scheduling=False, **options) as engine:
        steps, wanted = [], shuffled(engine, 1)
        for rank in ranks_of(engine):
            rank.faults.fire_in_swap = lambda rank=rank: steps.append(rank.num_launched)
            rank.experts.stage(wanted)
        # All in the first group, so that any other moves its experts in a dummy batch.
        ids = [engine.submit(*each, 0) for each in zip(*batch, strict=True)]
        engine.run_until(lambda: engine.outputs[ids[0]])
        engine.mail[engine.config.layout.planner_of(0)].put(UseExperts(EPOCH, 1))
        assert ids_of(engine.finish(ids)) == tokens_of(results)
        assert engine.metrics()["accepted_tokens"] == alone["accepted_tokens"]
        assert steps == steps[:1] * parse_options({"model": model, **sizes}).layout.num_ranks
        assert 1 < steps[0] < len(engine.plans) - 5
        for rank in ranks_of(engine):
            assert all(each.placement == wanted.placements[name] for name, each in rank.experts.read_loads().items())
        return wanted


@pytest.mark.parametrize(
    "sizes",
    [layout(dp=2, ep=True), layout(tp=2, ep=True), layout(2, 2, True) | SYMMETRIC, layout(dp=2, ep=True, pp=2)],
    ids=["DP+EP", "TP+EP", "both, symmetric", "PP"],
)
def test_all_ranks_move_the_targets_and_the_heads_experts_at_one_step(trained, sizes, monkeypatch):
    imitate_graphs(monkeypatch)
    moved = assert_moves_change_nothing(
        trained[0], "mtp", graph_sizes=(8, 32), **sizes, **eplb(num_redundant_experts=2)
    )
    spec = resolve(parse_options({"model": trained[0]})).target.spec
    assert len(moved.placements) == len(spec.sublayers("experts")) + 1


@pytest.mark.parametrize(
    ("name", "options"),
    [("gpt-oss", {}), ("longcat", {}), ("nemotron-latent", {}), ("experts", {}), ("granite", {"quantization": "fp8"})],
)
def test_each_kind_of_expert_moves_whole(saved, name, options):  # noqa: F811
    """Granite's five leave a slot to spare on two ranks."""
    assert_moves_change_nothing(saved(name), None, **layout(dp=2, ep=True), **eplb(), **options)


def test_the_loads_are_the_routers_choices_for_live_rows(saved):  # noqa: F811
    prompts, params = mixed_batch(3, 1)
    with threaded(saved("granite"), **layout(dp=2, ep=True), **eplb()) as engine:
        engine.generate(prompts, params)
        engine.metrics()
        found = sum(np.array([each.loads for each in rank.experts.read_loads().values()]) for rank in ranks_of(engine))
    reference, expected = AutoModelForCausalLM.from_pretrained(saved("granite")), np.zeros((2, 5), int)
    for number, layer in enumerate(reference.model.layers):

        def count(router, inputs, own=expected[number]):
            np.add.at(own, (inputs[0] @ router.weight.T).topk(2).indices.flatten(), 1)

        layer.block_sparse_moe.router.register_forward_pre_hook(count)
    for prompt in prompts:
        reference(torch.tensor([prompt]))
    assert found.tolist() == expected.tolist()


def test_an_epoch_brings_every_rank_to_its_map(trained):
    batch = mixed_batch(2, 8)
    with threaded(trained[0], "mtp", **layout(dp=2, ep=True), **eplb()) as engine:
        first, second = ranks_of(engine)
        first.experts.stage(shuffled(engine, 1))
        first.experts.use(1)
        wanted = shuffled(engine, 2)._replace(version=0)
        for rank in (first, second):
            rank.experts.adopt(wanted)
        assert ids_of(engine.generate(*batch)) == tokens_of(make_llm(trained[0]).generate(*batch))


def test_no_expert_is_taken_from_a_checkpoint_that_has_changed(tmp_path):
    model = save("mixtral", tmp_path)
    with threaded(model, **layout(dp=2, ep=True), **eplb()) as engine:
        os.utime(tmp_path / "model.safetensors", (0, 0))
        with pytest.raises(StartupError, match="it has changed since the model was loaded"):
            ranks_of(engine)[0].experts.stage(ExpertMap(1, {"0/0": [3, 2, 1, 0]}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (layout(dp=2) | eplb(), "enable_eplb: needs enable_expert_parallel"),
        (layout(dp=2, ep=True) | eplb() | {"batch_invariant": True}, "which batch_invariant forbids"),
        (layout(dp=2, ep=True) | {"eplb_config": {"step_interval": 5}}, "eplb_config: needs enable_eplb"),
        (layout(dp=2, ep=True) | eplb(num_redundant_experts=5), "more slots than the model's 4 experts"),
    ],
)
def test_what_cannot_work_is_refused(saved, options, message):  # noqa: F811
    with pytest.raises(StartupError, match=message):
        resolve(parse_options({"model": saved("mixtral"), **options}))
