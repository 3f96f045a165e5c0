"""The folder of heads, the trainer's pace, and the options."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from outrider.actors.placement import resource_bundles
from outrider.deploy.api.server.keys import Keys
from outrider.engine import StartupError
from outrider.engine.config.options import parse_options
from outrider.engine.config.validation.problems import Problems
from outrider.engine.startup.memory_estimate import Hardware, MemoryEstimate
from outrider.engine.startup.outline import outline
from outrider.engine.startup.resolve import resolve
from outrider.engine.training import folder as folder_module
from outrider.engine.training.folder import HeadFolder
from outrider.engine.training.pacer import Pacer
from tests.support.engines import RATIO_RULE
from tests.support.heads import save_random_eagle3
from tests.support.servers import ROOT
from tests.support.training import training_keys

TENSORS = {"fc.weight": torch.ones(9)}


def test_replicas_that_save_at_once_get_their_own_numbers(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        paths = list(pool.map(lambda _: HeadFolder(tmp_path, "m", "dspark").save(1, {}, TENSORS, 3), range(8)))
    assert sorted(path.name for path in paths) == [f"head-{number:06}" for number in range(1, 9)]
    assert sorted(path.name for path in tmp_path.glob("head-*")) == ["head-000006", "head-000007", "head-000008"]
    assert os.readlink(tmp_path / "latest") == "head-000008"


@pytest.mark.parametrize("num_writes", range(3))
def test_a_writer_that_is_killed_leaves_no_part_of_a_head(tmp_path, monkeypatch, num_writes):
    folder, write, writes = HeadFolder(tmp_path, "m", "dspark"), folder_module.write_private, []
    folder.save(1, {}, TENSORS, 3)

    def dying(path, contents):
        writes.append(write(path, contents if len(writes) < num_writes else contents[:5]))
        if len(writes) > num_writes:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(folder_module, "write_private", dying)
        patch.setattr(folder_module.shutil, "rmtree", lambda *_, **__: None)
        folder.save(2, {}, TENSORS, 3)
    assert folder.newest().version == 1
    folder.save(2, {}, TENSORS, 3)
    assert sorted(os.listdir(tmp_path)) == [".lock", "head-000001", "head-000002", "heads.json", "latest"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"heads.json": '{"version": 2, "more": 1}'}, "format version 2"),
        ({"heads.json": '{"version": 1, "model": "other", "method": "dspark"}'}, "dspark heads for 'other'"),
        ({"heads.json": "{"}, "damaged heads.json"),
        ({"head-000004": ""}, "holds head-000004, but no heads.json"),
        ({"latest": ""}, "holds latest, but no heads.json"),
    ],
)
def test_a_folder_that_is_anothers_is_refused_and_left_alone(tiny, tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(StartupError, match=message):
        resolve(parse_options({"model": tiny, "speculative_config": training_keys(tmp_path)}))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({"method": "mtp"}, {}, "trains 'dspark' and 'eagle3', not 'mtp'"),
        (RATIO_RULE, {}, "each new head would change a seed's text"),
        ({}, {"kv_transfer_config": {"kv_role": "kv_both"}}, "KV would come from another head"),
        ({}, {"api_key": ["a", "b"]}, "List those to learn from"),
        ({"training": {"api_keys": ["c"]}}, {"api_key": ["a", "b"]}, "a key that api_key lacks"),
        ({"training": {"time_share": 0}}, {}, "time_share: Input should be greater than 0"),
        ({"training": {"time_share": 0.5, "dedicated_gpu": True}}, {}, "shares no time"),
        ({"training": {"dedicated_gpu": True}}, {"device": "cpu"}, "runs on no GPU"),
        ({"training": {"buffer_gib": 1e-6}}, {}, r"buffer_gib: holds \d+ tokens"),
        ({"training": {"timeshare": 0.5}}, {}, "Did you mean time_share"),
    ],
)
def test_options_that_do_not_fit(tiny, tmp_path, keys, options, message):
    with pytest.raises(StartupError, match=message):
        resolve(parse_options({"model": tiny, "speculative_config": training_keys(tmp_path, **keys), **options}))


def test_a_head_that_cannot_be_trained_is_refused(trained, tmp_path):
    head = save_random_eagle3(tmp_path / "head", block={"num_hidden_layers": 2}, eagle_aux_hidden_state_layer_ids=[0])
    keys = training_keys(tmp_path / "heads", "eagle3", model=head)
    with pytest.raises(StartupError, match="cannot train a head with several EAGLE3 layers"):
        resolve(parse_options({"model": trained[0], "speculative_config": keys}))


def test_it_needs_no_other_key_and_a_dry_run_writes_nothing(tiny, tmp_path):
    keys = json.dumps({"online_training": {"output_directory": str(tmp_path / "heads")}})
    config = resolve(parse_options({"model": tiny, "speculative_config": keys}))
    assert (config.draft_method, config.num_speculative_tokens, config.lookup_method) == ("dspark", 6, "suffix")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_dedicated", [False, True])
def test_a_trainer_takes_a_gpu_or_some_of_the_first_ranks_memory(tmp_path, is_dedicated):
    shape, hardware = ROOT / "benchmarks/shapes/llama-3.1-8b", Hardware.hopper(80 * 2**30)
    keys = training_keys(tmp_path, training={"dedicated_gpu": is_dedicated, "buffer_gib": 1})
    options = parse_options({"model": str(shape), "speculative_config": keys, "data_parallel_size": 2})
    assert [each["GPU"] for each in resource_bundles(options, True)] == [1 + is_dedicated, 1]
    _, *trainers = MemoryEstimate(outline(options, shape, hardware, Problems()), hardware).footprints()
    assert [8 < each.fixed_bytes / 2**30 < 20 for each in trainers] == [True] * (not is_dedicated)


def test_only_the_named_keys_are_learnt_from_even_within_a_tenant():
    keys = training_keys("heads", training={"api_keys": "b"})
    given = {"api_key": ["a", "b", "c"], "api_key_tenants": ["x", "x", "y"], "speculative_config": keys}
    options = parse_options({"model": "m", **given})
    assert [Keys(options)._find({"x-api-key": key})[1] for key in "abc"] == [True, False, True]
    assert "'b'" not in repr(options.training)


@pytest.mark.parametrize(("is_idle", "share"), [(False, 0.1), (True, 1)])
def test_the_trainer_keeps_to_its_share_unless_the_server_is_idle(is_idle, share):
    pacer, now_s = Pacer(0.1, 0), 0.0
    while now_s < 300:
        if pacer.may_work(now_s, is_idle):
            began_s, now_s = now_s, now_s + (0.5 if int(now_s) % 7 == 0 else 0.03)
            pacer.note_work(began_s, now_s)
        else:
            pacer.note_time(now_s := now_s + 0.001)
    assert pacer.worked_s / now_s == pytest.approx(share, rel=0.03)
    assert pacer.recent_share == pytest.approx(share, rel=0.1)
