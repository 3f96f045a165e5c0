"""Which files and commits come from the Hub, against a mock of it on loopback."""

import shutil

import pytest
from huggingface_hub import constants, snapshot_download

from outrider.deploy.api.tracing import fingerprint
from outrider.engine.config.options import parse_options
from outrider.engine.startup.resolve import resolve
from outrider.engine.text.prompts import PromptEncoder
from outrider.models.errors import StartupError, TransientStartupError
from tests.support.hub import NEW, OLD, mock_hub, use_hub

UNREAD = {"original/params.json": b"{}", "original/tokenizer.model": b"x", "LICENSE.txt": b"x", "results.json": b"{}"}


@pytest.fixture
def hub(tiny, monkeypatch):
    with mock_hub(tiny) as hub:
        hub.files |= UNREAD
        use_hub(hub, monkeypatch)
        yield hub


def options_for(cache, **options):
    speculation = {"model": "a/draft", "num_speculative_tokens": 1}
    given = {"model": "a/target", "tokenizer": "a/words", "speculative_config": speculation, "download_dir": cache}
    return parse_options(given | options)


def commits_in(cache):
    return {(path.parents[1].name.split("--")[-1], path.name) for path in cache.glob("*/snapshots/*")}


def test_a_host_that_starts_after_a_push_loads_the_first_hosts_commits(hub, tmp_path):
    first = resolve(options_for(cache := tmp_path / "cache"))
    shutil.rmtree(cache)
    hub.main = NEW
    second = resolve(options_for(cache), first.commits)
    PromptEncoder(second.pinned_options)
    assert commits_in(cache) == {("target", OLD), ("draft", OLD), ("words", OLD)}
    assert second.options == options_for(cache) and OLD in second.commits.describe()
    assert fingerprint(first) == fingerprint(second) != fingerprint(resolve(options_for(cache)))


def test_each_part_has_its_own_revision(hub, tmp_path):
    speculation = {"model": "a/draft", "revision": NEW, "num_speculative_tokens": 1}
    resolve(options_for(tmp_path, tokenizer=None, tokenizer_revision=NEW, revision=OLD, speculative_config=speculation))
    assert commits_in(tmp_path) == {("target", OLD), ("target", NEW), ("draft", NEW)}


@pytest.mark.parametrize("lacks_own_file", [False, True])
def test_offline_a_cache_needs_only_the_files_that_are_read(hub, tmp_path, monkeypatch, lacks_own_file):
    left_out = [*UNREAD, *["generation_config.json"] * lacks_own_file]
    snapshot_download("a/target", cache_dir=tmp_path, ignore_patterns=left_out)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    options = parse_options({"model": "a/target", "download_dir": tmp_path})
    if lacks_own_file:
        with pytest.raises(StartupError, match=r"generation_config\.json") as raised:
            resolve(options)
        assert raised.type is StartupError
    else:
        assert resolve(options).commits.model == OLD


def test_offline_a_cache_needs_no_list_of_the_commits_files(hub, tmp_path, monkeypatch):
    snapshot_download("a/target", cache_dir=tmp_path)
    shutil.rmtree(tmp_path / "models--a--target/trees")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve(parse_options({"model": "a/target", "download_dir": tmp_path})).commits.model == OLD


@pytest.mark.parametrize(("status", "kind"), [(503, TransientStartupError), (401, StartupError), (404, StartupError)])
def test_an_outage_may_pass_and_a_refusal_is_final(hub, tmp_path, status, kind):
    hub.status = status
    with pytest.raises(StartupError, match="download failed") as raised:
        resolve(options_for(tmp_path))
    assert raised.type is kind


@pytest.mark.parametrize(
    ("change", "changes_text"),
    [
        ({"quantization": "fp8"}, True),
        ({"load_format": "dummy"}, True),
        ({"all_reduce_backend": "symm_mem"}, True),
        ({"chat_template": "{{ messages }}"}, True),
        ({"speculative_config": {"method": "suffix"}}, False),
        ({"max_num_seqs": 3}, False),
    ],
)
def test_the_fingerprint_follows_what_can_change_a_seeds_text(tiny, change, changes_text):
    usual, changed = (fingerprint(resolve(parse_options({"model": tiny, **each}))) for each in ({}, change))
    assert (usual != changed) == changes_text
