"""The heads that the trainer differentiates, against speculators' models, from every layout that it starts from."""

import pytest
import torch
from safetensors.torch import load_file

from outrider.engine.config.options import parse_options
from outrider.engine.startup.resolve import resolve
from outrider.engine.training import trainer as trainer_module
from outrider.engine.training.trainer import Trainer
from outrider.engine.training.versions import Resumed
from outrider.models.heads.trainable.head import Windows
from tests.model.test_block_heads import DEEPSPEC, SPECULATORS, saved  # noqa: F401
from tests.model.test_heads import deep  # noqa: F401
from tests.support.block_references import speculators_reference
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.engines import random_prompt, tiny_options
from tests.support.head_references import eagle3_reference, load_target
from tests.support.heads import edit_weights, save_random_eagle3
from tests.support.training import SMALL, training_keys

pytestmark = pytest.mark.usefixtures("small_batches")
DEPTH, ANCHORS, NUM_OTHERS = 3, [2, 11, 12, 30], 9
EAGLE3 = {
    "speculators": {},
    "original": {"is_original": True},
    "whole vocabulary": {"is_reduced": False, "norm_before_fc": True, "norm_output": True},
    "qwen3": {"block": {"model_type": "qwen3"}, "fc_norm": True, "norm_before_residual": False},
}


def rounded(head):
    """The trainer holds heads in bfloat16."""
    return edit_weights(
        head, lambda all_: all_.update({k: v.bfloat16().float() for k, v in all_.items() if v.is_floating_point()})
    )


@pytest.fixture
def compare(deep, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(trainer_module, "training_dtype", lambda _: torch.float32)

    @torch.no_grad()
    def run(method, head, reference_of):
        """The rows follow those of another request, which the head must not see. Then the head is saved."""
        keys = training_keys(tmp_path / "heads", method, model=rounded(head))
        config = resolve(parse_options({"model": deep, "device": "cpu", **tiny_options(speculative_config=keys)}))
        trainer, target, tokens = Trainer(config, torch.device("cpu"), Resumed()), load_target(deep), random_prompt(40)
        passed = target.model(torch.tensor([tokens]), output_hidden_states=True)
        own = torch.cat([passed.hidden_states[layer] for layer in config.head.spec.aux_layers], -1)[0, :-1]
        places, states = slice(NUM_OTHERS, NUM_OTHERS + len(own)), torch.randn(1, SMALL.window_rows, own.shape[1])
        next_tokens, runs = torch.zeros(2, 1, SMALL.window_rows, dtype=torch.long)
        states[0, places], next_tokens[0, places], runs[0, places] = own, torch.tensor(tokens[1:]), 1
        weights = {name: each.float() for name, each in trainer._current.items()}
        inputs = weights, Windows(states, None, next_tokens, None, runs), torch.tensor([ANCHORS]) + NUM_OTHERS
        drafted, shortened = trainer._model(*inputs, DEPTH), trainer._model(*inputs, DEPTH - 1)
        assert torch.allclose(shortened.states, drafted.states[:, :, :-1], atol=1e-4) == trainer._model.is_causal
        logits = trainer._teacher.vocabulary.draft_logits(weights, drafted)[0]
        ours = torch.full((len(ANCHORS), DEPTH, VOCAB_SIZE), -torch.inf).index_copy_(
            2, trainer._teacher.target_ids, logits
        )
        trainer.saver._save(trainer.head)
        assert load_file(tmp_path / "heads/latest/model.safetensors").keys() >= weights.keys()
        for folder in (
            None,
            edit_weights(
                tmp_path / "heads/latest",
                lambda all_: all_.update({k: v.float() for k, v in all_.items() if v.is_floating_point()}),
            ),
        ):
            reference = reference_of(folder)
            for anchor, own_logits in zip(ANCHORS, ours, strict=True):
                expected = reference(tokens[: anchor + 2], tokens[anchor + 2 : anchor + 1 + DEPTH])
                torch.testing.assert_close(own_logits.log_softmax(1), expected.log_softmax(1), atol=3e-4, rtol=3e-4)

    return run


@pytest.mark.parametrize("name", [*(name for name, (kind, _) in SPECULATORS.items() if kind == "dspark"), *DEEPSPEC])
def test_dspark_and_its_saved_copy_give_speculators_logits(deep, saved, compare, tmp_path, name):  # noqa: F811
    head, _, spare_rows = saved(name)

    def reference_of(copy):
        folders = (copy,) if copy else (tmp_path / "source", head) if name in DEEPSPEC else (head,)
        reference = speculators_reference(deep, *folders)
        return lambda tokens, drafts: reference(tokens, drafts, DEPTH + spare_rows)

    compare("dspark", head, reference_of)


@pytest.mark.parametrize("name", EAGLE3)
def test_eagle3_and_its_saved_copy_give_speculators_logits(deep, compare, tmp_path, name):  # noqa: F811
    head = save_random_eagle3(tmp_path / "head", **EAGLE3[name])
    compare("eagle3", head, lambda copy: eagle3_reference(deep, copy or head))
