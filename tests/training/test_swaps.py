"""A swap on several ranks, and in place, as CUDA graphs need it."""

import shutil

import pytest

from outrider.engine.config.parallel import COORDINATOR, SCHEDULER, TARGET, ActorId
from outrider.engine.execution.proposers.overwrite import overwrite
from outrider.engine.messages import UseHead
from outrider.engine.training.first_head import read_first_head
from outrider.engine.training.folder import HeadFolder
from outrider.engine.training.versions import HeadVersions, PromotedHead
from outrider.kernels.linear import layer
from tests.support.engines import generate_counted, make_llm, tokens_of
from tests.support.threaded import EPOCH, ids_of, layout, threaded
from tests.support.training import traffic, training_keys, training_llm
from tests.training.test_trainable_heads import rounded

pytestmark = pytest.mark.usefixtures("small_batches")


@pytest.fixture(params=["dspark", "eagle3"])
def head(request, drafter_for_trained, tmp_path):
    return request.param, rounded(shutil.copytree(drafter_for_trained(request.param), tmp_path / "head"))


@pytest.mark.parametrize(
    "sizes",
    [layout(tp=2), layout(dp=2, ep=True), layout(tp=2, dp=2, ep=True), layout(tp=2, pp=2)],
    ids=["TP", "DP+EP", "both", "PP"],
)
def test_all_ranks_change_at_one_step_and_then_accept_what_one_rank_does(trained, head, tmp_path, sizes):
    (method, folder), during, after = head, traffic(4, max_tokens=100), traffic(6, 50, max_tokens=20)
    alone = make_llm(trained[0], folder)
    with threaded(
        trained[0], speculative_config=training_keys(tmp_path / "heads", method, model=folder), **sizes
    ) as engine:
        ranks, steps = (
            [role for actor_id, role in engine.roles.items() if actor_id.role == TARGET and not actor_id.later_stages],
            [],
        )
        promoted, _ = read_first_head(engine.config, HeadFolder(str(tmp_path / "heads"), "", method))
        for rank in ranks:
            rank.faults.fire_in_swap = lambda rank=rank: steps.append(rank._num_forwards)
            rank.heads.stage(promoted)
        # All in the first group, so that the other swaps in a dummy batch.
        ids = [engine.submit(*each, 0) for each in zip(*during, strict=True)]
        engine.run_until(lambda: engine.outputs[ids[0]])
        engine.mail[ActorId(COORDINATOR if engine.config.layout.is_dp_ep else SCHEDULER)].put(UseHead(EPOCH, 1))
        assert ids_of(engine.finish(ids)) == tokens_of(alone.generate(*during))
        assert len(steps) == len(ranks) and len(set(steps)) == 1 and steps[0] > 1
        assert not any(header.head_passes for header in engine.headers if not header.head_version)
        before, _ = engine.metrics(), engine.generate(*after)
        assert (
            (engine.metrics() - before)["accepted_tokens"] == generate_counted(alone, *after)[1]["accepted_tokens"] > 20
        )


@pytest.mark.parametrize("method", ["dspark", "eagle3"])
def test_a_rank_does_no_work_for_a_head_until_there_is_one(trained, tmp_path, method):
    llm = training_llm(trained[0], tmp_path, method)
    llm._engine._training.tick = lambda: None
    proposer, calls = llm._engine.roles[ActorId(TARGET)]._runner.proposer, []
    proposer.extend = proposer._passes = lambda *args: calls.append(args)
    assert tokens_of(llm.generate(*traffic(2))) == tokens_of(make_llm(trained[0]).generate(*traffic(2)))
    assert not calls


def test_a_head_that_is_overwritten_drafts_as_a_loaded_one(trained, head, tmp_path, monkeypatch):
    monkeypatch.setattr(layer, "can_pack", lambda _: False)
    monkeypatch.setattr(layer.Bf16Gemm, "if_exact", lambda _: None)
    (method, folder), batch = head, traffic(6, max_tokens=20)
    llm = training_llm(trained[0], tmp_path / "heads", method, keys={"model": folder})
    llm._engine._training.tick = lambda: None
    proposer, promoted = llm._engine.roles[ActorId(TARGET)]._runner.proposer, llm._engine._training._trainer.head
    expected = generate_counted(make_llm(trained[0], folder), *batch)[1]["accepted_tokens"]
    zeros = {name: each if name in ("d2t", "t2d") else 0 * each for name, each in promoted.arrays.items()}
    for arrays, is_whole in ((zeros, False), (promoted.arrays, True)):
        overwrite(proposer._head, proposer.stage_head(PromotedHead(0, arrays)))
        params = [each.clone(cache_salt=str(is_whole)) for each in batch[1]]
        assert (generate_counted(llm, batch[0], params)[1]["accepted_tokens"] == expected) == is_whole


def test_no_kv_or_logit_of_the_last_head_outlives_a_swap(trained, head, tmp_path):
    llm = training_llm(trained[0], tmp_path / "heads", head[0], keys={"model": head[1]})
    llm.generate(*traffic(2, max_tokens=8))
    proposer = llm._engine.roles[ActorId(TARGET)]._runner.proposer
    assert all(each.any() for each in proposer.cache.tensors)
    proposer.install_head(proposer.stage_head(llm._engine._training._trainer.head))
    assert not any(each.any() for each in proposer.cache.tensors)
    assert not proposer.drafts._scattered.isfinite().any()


def test_a_late_stage_does_not_displace_a_newer_head():
    installed = []
    versions = HeadVersions(lambda head: head.version, installed.append)
    for version in (1, 3, 2):
        versions.stage(PromotedHead(version, {}))
    versions.use(3)
    versions.use(3)
    assert installed == [3]
