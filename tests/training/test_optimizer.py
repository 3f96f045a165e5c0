import pytest
import torch

from outrider.engine.training import trainer
from outrider.engine.training.learning.muon import MOMENTUM, Muon
from tests.support.training import settle, traffic, training_llm


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-6), (torch.float32, 0.05)])
@pytest.mark.parametrize("shape", [(24, 64), (64, 24)])
def test_muon_moves_weights_as_torchs_does(dtype, tolerance, shape):
    start, *gradients = torch.randn(5, *shape, generator=torch.Generator().manual_seed(0))
    ours, theirs = start.clone(), start.clone()
    muon = Muon([ours], 0.05, dtype)
    reference = torch.optim.Muon([theirs], 0.1, 0.05, MOMENTUM, adjust_lr_fn="match_rms_adamw")
    for gradient in gradients:
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        muon.step(0.1)
        reference.step()
    assert ours.grad is None
    assert (ours - theirs).norm() < tolerance * (theirs - start).norm()


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("method", ["dspark", "eagle3"])
def test_a_cpu_without_bfloat16_multiplies_only_in_float32(trained, tmp_path, monkeypatch, method):
    monkeypatch.setattr(trainer, "training_dtype", lambda _: torch.float32)
    llm = training_llm(trained[0], tmp_path, method, {"time_share": 1e-6})
    llm.generate(*traffic(16, max_tokens=24), use_tqdm=False)
    with torch.profiler.profile(record_shapes=True) as profile:
        assert settle(llm)["trainer_candidate_length"] > 0
    products = [each for each in profile.events() if each.name in ("aten::mm", "aten::addmm", "aten::bmm")]
    assert {each.input_dtypes[0] for each in products} == {"float"}
