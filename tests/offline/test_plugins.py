"""Drafters from other packages: the example's, and some that misbehave."""

import tomllib
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from outrider.engine import DraftHead, SamplingParams, StartupError, TokenDrafter
from tests.support.checkpoints import COUNTING, ENDLESS, SCRIPTED_WIDTH
from tests.support.engines import generate_counted, make_llm

EXAMPLE = Path(__file__).parents[2] / "examples" / "my_drafters"
GREEDY = SamplingParams(temperature=0)


class OneState(DraftHead):
    def forward(self, tokens, states, step):
        return self.context.embed(tokens)


class TwoStates(DraftHead):
    """Right at every depth only if its second state comes back: the first would make it say nothing."""

    def read_target(self, states):
        return torch.ones_like(states)

    def forward(self, tokens, states, step):
        return self.context.embed(tokens) * states.amin(1, keepdim=True), states


class ThreeStates(DraftHead):
    def forward(self, tokens, states, step):
        return states, states, states


class NarrowLogits(OneState):
    def logits(self, states):
        return states[:, :7]


class Careless(TokenDrafter):
    def propose(self, token_ids, max_drafts):
        del token_ids[:]
        while True:
            yield 10**9


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    points = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]["outrider.drafters"]
    points |= {each.__name__: f"{__name__}:{each.__name__}" for each in (OneState, TwoStates, ThreeStates)}
    points |= {each.__name__: f"{__name__}:{each.__name__}" for each in (NarrowLogits, Careless)}
    points |= {"absent": "no_such_module:Head", "unrelated": "pathlib:Path"}
    (info := tmp_path / "my_drafters-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-drafters\nVersion: 1.0\n")
    lines = [f"{name} = {target}" for name, target in points.items()]
    (info / "entry_points.txt").write_text("\n".join(["[outrider.drafters]", *lines]))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)


def with_plugin(model, method, /, **speculation):
    fixed = {"num_speculative_tokens": 3, "enable_adaptive_verification": False}
    return make_llm(model, speculative_config={"method": method, **fixed, **speculation})


def test_the_manual_shows_the_example_as_it_is():
    page = (EXAMPLE.parents[1] / "docs" / "speculative-decoding.md").read_text()
    assert (EXAMPLE / "my_drafters.py").read_text() in page


def test_the_examples_token_drafter(scripted):
    [result], counts = generate_counted(with_plugin(scripted, "repeat"), ENDLESS, GREEDY)
    assert (result.outputs[0].text, counts["accepted_tokens"], counts["draft_tokens"]) == (ENDLESS * 16, 11, 11)


@pytest.mark.parametrize("method", ["mixer", "OneState", "TwoStates"])
def test_a_head_may_return_the_typed_result_one_tensor_or_a_pair(scripted, tmp_path, method):
    save_file({"mix.weight": torch.eye(SCRIPTED_WIDTH, 2 * SCRIPTED_WIDTH)}, tmp_path / "model.safetensors")
    llm = with_plugin(scripted, method, **({"model": tmp_path} if method == "mixer" else {}))
    [result], counts = generate_counted(llm, ">", GREEDY)
    assert (result.outputs[0].text, counts["accepted_tokens"], counts["draft_tokens"]) == (COUNTING, 9, 9)


def test_a_careless_token_drafter_costs_only_speed(scripted, caplog):
    [result], counts = generate_counted(with_plugin(scripted, "Careless"), ">", GREEDY)
    assert (result.outputs[0].text, counts["draft_tokens"]) == (COUNTING, 0)
    assert caplog.text.count("outside the vocabulary") == 1


@pytest.mark.parametrize(
    ("method", "speculation", "message"),
    [
        ("mixr", {}, "'mixr' is not supported. Use one of: 'auto', .*'mixer'"),
        ("mixer", {}, "has weights. Name their folder"),
        ("repeat", {"max_model_len": 5}, "has no use for"),
        ("absent", {}, "no_such_module:Head.* cannot be imported"),
        ("unrelated", {}, "no subclass of DraftHead or TokenDrafter"),
        ("ThreeStates", {}, "ThreeStates.forward must return one tensor or a pair"),
        ("NarrowLogits", {}, r"NarrowLogits.logits must return \(1, 331\), not \(1, 7\)"),
    ],
)
def test_a_faulty_plugin_stops_start_up(tiny, method, speculation, message):
    with pytest.raises(StartupError, match=message):
        with_plugin(tiny, method, **speculation)
