"""Configs and shards in the forms in which other programs save them."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider.engine.config.options import parse_options
from outrider.engine.startup.resolve import resolve
from outrider.models.errors import StartupError
from outrider.models.weights.checkpoint import Checkpoint
from tests.offline.test_hub import hub  # noqa: F401
from tests.support.checkpoints import LATENT, save_random
from tests.support.heads import edit_config
from tests.support.newer_families import save_with_head

YARN = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
OTHER_FILES = ("consolidated.safetensors", "adapter_model.safetensors", "._model-00001-of-00003.safetensors")


def spec_of(folder, **options):
    return resolve(parse_options({"model": str(folder), **options})).target.spec


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    rope = YARN | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7}
    return save_random(tmp_path_factory.mktemp("deepseek"), "deepseek_v3", **LATENT, rope_parameters=rope)


@pytest.mark.parametrize("is_trusted", [False, True])
def test_kimi_k2_is_a_deepseek_v3_whose_own_config_class_is_not_needed(deepseek, tmp_path, is_trusted):
    folder = shutil.copytree(deepseek, tmp_path / "kimi")
    (folder / "configuration_deepseek.py").write_text("raise ImportError('written for an older transformers')")
    edit_config(folder, model_type="kimi_k2", auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"})
    assert spec_of(folder, trust_remote_code=is_trusted) == spec_of(deepseek)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("names", [{"type": "deepseek_yarn"}, {"type": "yarn", "rope_type": "deepseek_yarn"}])
def test_deepseek_yarn_is_deepseeks_yarn(deepseek, tmp_path, key, names):
    rope = YARN | names | {"mscale": 1.0, "mscale_all_dim": 0.7}
    folder = edit_config(shutil.copytree(deepseek, tmp_path / "saved"), **{"rope_parameters": None, key: rope})
    assert spec_of(folder) == spec_of(deepseek, hf_overrides={key: rope}) == spec_of(deepseek)


def test_deepseek_yarn_has_vllms_amplitude_without_latent_attention(tiny):
    own, usual = (
        spec_of(tiny, hf_overrides={"rope_scaling": YARN | {"rope_type": kind, "mscale": 2.0}}).rope
        for kind in ("deepseek_yarn", "yarn")
    )
    assert own.inverse_frequencies == usual.inverse_frequencies
    assert own.amplitude == pytest.approx(1 + 0.2 * math.log(4))


def test_a_time_step_limit_that_limits_nothing_in_each_spelling(tmp_path):
    usual = spec_of(folder := save_with_head("nemotron", tmp_path))
    unlimited = [None, [0, math.inf], [0.0, None], [0, "Infinity"], ["0", "inf"], [0, {"__float__": "Infinity"}]]
    for limit in [*unlimited, [0, 1e9], [0.0, 1e30], [0, 10**40], [-math.inf, 3.4e38]]:
        assert spec_of(edit_config(folder, time_step_limit=limit)) == usual
    assert spec_of(folder, hf_overrides={"time_step_limit": [0, None]}) == usual
    for limit in ([0.001, None], [0, 100], [0, math.nan], [0], "none"):
        with pytest.raises(StartupError, match="time_step_limit"):
            spec_of(edit_config(folder, time_step_limit=limit))


def cut_up(source, folder, names):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(Path(source) / "model.safetensors")
    for index, name in enumerate(names):
        save_file(dict(list(tensors.items())[index :: len(names)]), folder / name)
    for name in OTHER_FILES:
        (folder / name).write_bytes(b"not to be read")
    return tensors


def numbered(pattern="model-{:05}-of-00003.safetensors", first=1):
    return [pattern.format(number) for number in range(first, first + 3)]


@pytest.mark.parametrize("names", [numbered(), numbered(first=0), numbered("part{}.safetensors"), ["a.safetensors"]])
def test_shards_without_an_index(tiny, tmp_path, names):
    tensors = cut_up(tiny, folder := tmp_path / "cut", names)
    checkpoint = Checkpoint(folder, torch.float32, torch.device("cpu"))
    assert spec_of(folder) == spec_of(tiny) and set(checkpoint.names) == set(tensors)
    assert all(torch.equal(checkpoint.take(name, *each.shape), each) for name, each in tensors.items())


@pytest.mark.parametrize("names", [numbered(), numbered("model-{}-of-3.safetensors")])
@pytest.mark.parametrize("lost", [0, 2])
def test_a_missing_shard_is_named(tiny, tmp_path, names, lost):
    cut_up(tiny, folder := tmp_path / "cut", names)
    (folder / names[lost]).unlink()
    with pytest.raises(StartupError, match=f"lacks the shard {names[lost]}"):
        spec_of(folder)


def test_a_second_copy_of_a_shard_is_named(tiny, tmp_path):
    cut_up(tiny, folder := tmp_path / "cut", names := numbered())
    shutil.copy(folder / names[1], folder / "old.safetensors")
    with pytest.raises(StartupError, match=f"twice, in {names[1]} and old.safetensors"):
        spec_of(folder)


def test_the_hub_gives_shards_without_an_index_and_no_other_weights(hub, tiny, tmp_path):  # noqa: F811
    cut_up(tiny, folder := tmp_path / "cut", names := numbered())
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()} | {"original/model.safetensors": b"x"}
    fetched = resolve(parse_options({"model": "a/target", "download_dir": tmp_path / "cache"})).target.folder
    assert sorted(path.name for path in fetched.rglob("*.safetensors")) == names
