"""`method: auto` picks the best drafter that needs no download, and a start without one points to an unused head."""

import logging
import shutil

import pytest

from outrider.deploy.runtime.announcement import describe_engine
from outrider.engine import StartupError
from outrider.engine.config.options import parse_options
from outrider.engine.startup.resolve import resolve
from tests.support.engines import RATIO_RULE, generate_counted, make_llm, mixed_batch, tokens_of
from tests.support.heads import edit_weights
from tests.support.newer_families import save_with_head


def resolved(model, /, **keys):
    return resolve(parse_options({"model": model, "speculative_config": {"method": "auto", **keys}}))


@pytest.fixture(scope="module")
def stripped(trained, tmp_path_factory):
    """Its config declares a head, which its weights lack."""
    folder = shutil.copytree(trained[0], tmp_path_factory.mktemp("stripped") / "model")
    return edit_weights(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if ".layers.2." in name])


def test_it_takes_the_head_with_suffix_or_suffix_alone(trained, tiny, stripped):
    for model, wanted in (
        (trained[0], ("mtp", True, 8)),
        (tiny, ("suffix", False, 24)),
        (stripped, ("suffix", False, 8)),
    ):
        config = resolved(model)
        assert (config.draft_method, config.head is not None, config.num_speculative_tokens) == wanted
        assert config.lookup_method == "suffix" and config.adapts_depth
    assert "drafter mtp + suffix (up to 8 tokens)" in describe_engine(resolved(trained[0]), 10)


@pytest.mark.parametrize("name", ["trained", "tiny", "stripped", "qwen3-next"])
def test_it_drafts_and_changes_no_token(request, trained, tmp_path, name):
    named = {"trained": lambda: trained[0], "qwen3-next": lambda: save_with_head(name, tmp_path)}
    model = named.get(name, lambda: request.getfixturevalue(name))()
    llm = make_llm(model, speculative_config={"method": "auto", "enable_adaptive_verification": False})
    expected = tokens_of(make_llm(model).generate(*mixed_batch(3)))
    assert tokens_of(llm.generate(*mixed_batch(3))) == expected
    results, counts = generate_counted(llm, *mixed_batch(3))
    assert tokens_of(results) == expected and counts["accepted_tokens"] > 30


def test_other_keys_still_apply(trained, tiny):
    config = resolved(trained[0], num_speculative_tokens=3, lookup="ngram", prompt_lookup_max=2)
    assert (config.num_speculative_tokens, config.lookup_method, config.speculation.lookup_range) == (
        3,
        "ngram",
        (2, 2),
    )
    assert resolved(tiny, lookup="ngram").draft_method == "ngram"
    assert resolved(tiny, suffix_decoding_max_tree_depth=5).speculation.suffix_decoding_max_tree_depth == 5
    assert not resolved(trained[0], **RATIO_RULE).lookup_method
    for keys, message in (
        ({"model": tiny}, "model: method 'auto' has no use for it"),
        (RATIO_RULE, "needs a draft head"),
    ):
        with pytest.raises(StartupError, match=message):
            resolved(tiny, **keys)


def test_a_start_without_speculation_names_an_unused_head_once(trained, tiny, stripped, caplog):
    caplog.set_level(logging.INFO, "outrider")
    for model in (tiny, stripped):
        make_llm(model)
    make_llm(trained[0], "mtp")
    assert "speculation is off" not in caplog.text
    make_llm(trained[0])
    assert (
        caplog.text.count('has an MTP head, but speculation is off. Set speculative_config to {"method": "auto"}') == 1
    )
