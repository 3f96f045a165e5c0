"""What each trainer finds, and which options are refused."""

import json
import stat

import pytest
import torch

from outrider.deploy.disaggregated import options_of
from outrider.engine import SamplingParams, StartupError
from outrider.engine.capture import formats
from tests.support.captures import LAYERS, assert_captured, assert_states, capturing
from tests.support.checkpoints import save_random
from tests.support.engines import make_llm, random_prompt, tokens_of
from tests.support.head_references import import_reference

PROMPTS = [random_prompt(2 + 3 * seed, seed) for seed in range(5)]
PARAMS = SamplingParams(seed=0, max_tokens=4, ignore_eos=True)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


def capture(model, folder, layers, **config):
    """Returns each record's tokens, in order."""
    outputs = tokens_of(make_llm(model, **capturing(folder, layers, **config)).generate(PROMPTS, PARAMS))
    assert all(not stat.S_IMODE(path.stat().st_mode) & 0o077 for path in folder.rglob("*"))
    return [prompt + output[:-1] for prompt, output in zip(PROMPTS, outputs, strict=True)]


def test_speculators_own_loader_reads_two_runs_as_one_dataset(deep, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_SHARD_ROWS", 3)
    texts = capture(deep, tmp_path, None, write_interval=2) + capture(deep, tmp_path, None, write_interval=4)
    dataset = import_reference("speculators.train.data").ArrowDataset(128, str(tmp_path), on_missing="raise")
    assert dataset.approx_lengths == list(map(len, texts))
    for number, token_ids in enumerate(texts):
        row = dataset[number]
        assert row["input_ids"].tolist() == token_ids and row["loss_mask"].nonzero().numel() == 3
        # Its own defaults, (2, 4, 5) by the layer that a state enters.
        assert_states(row["hidden_states"].unflatten(1, (3, -1)), deep, token_ids, [1, 3, 4])
        assert_states(row["verifier_last_hidden_states"], deep, token_ids, 7)


@pytest.mark.parametrize(("layers", "aux"), [(None, [1, 3, 4]), ([7, -1, 0], [0, 7, -1]), ([-1], None)])
def test_tensorrt_llm_files(deep, tmp_path, layers, aux):
    texts = capture(deep, tmp_path, layers, format="trtllm", write_interval=2, file_prefix="run")
    assert {path.name for path in tmp_path.glob("*.pt")} == {"run_2.pt", "run_4.pt", "run_5.pt"}
    records = [record for count in (2, 4, 5) for record in torch.load(tmp_path / f"run_{count}.pt")]
    assert [(each["id"], each["input_ids"].tolist()) for each in records] == list(enumerate(texts, 1))
    for record, token_ids in zip(records, texts, strict=True):
        assert_states(record["hidden_state"], deep, token_ids, -1)
        assert record["loss_mask"].tolist() == [0] * (len(token_ids) - 3) + [1] * 3
        assert ("aux_hidden_states" in record) == bool(aux)
        if aux:
            assert_states(record["aux_hidden_states"].view(len(token_ids), 3, -1), deep, token_ids, aux)


def test_specforge_files(deep, tmp_path):
    for number, token_ids in enumerate(capture(deep, tmp_path, None, format="specforge")):
        record = torch.load(tmp_path / f"data_{number}.ckpt")
        assert record["input_ids"].tolist() == token_ids and record["loss_mask"].sum() == 3
        assert record["aux_hidden_state"].shape == (1, len(token_ids), 3 * 48)
        assert_states(record["aux_hidden_state"].view(len(token_ids), 3, -1), deep, token_ids, [1, 3, 4])
        assert_states(record["hidden_state"].squeeze(0), deep, token_ids, -1)


def test_a_directory_of_version_1_is_continued(tiny, tmp_path):
    contents = {"format": "speculators", "file_prefix": "data", "model": tiny, "dtype": "float32", "hidden_size": 48}
    counts = {"num_records": 0, "batch_end": 0, "used_bytes": 0}
    (tmp_path / "capture.json").write_text(json.dumps({"version": 1, "contents": contents | {LAYERS: [1]}, **counts}))
    outputs = tokens_of(make_llm(tiny, **capturing(tmp_path, [1])).generate(PROMPTS, PARAMS))
    assert_captured(tmp_path, tiny, PROMPTS, outputs, [1])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"layers": []}, f"{LAYERS}: is empty"),
        ({"layers": [0, 2]}, f"{LAYERS}: the model has no layer 2. Use 0 to 1"),
        ({"layers": [-2]}, "no layer -2"),
        ({"layers": [1, 0, 1]}, f"{LAYERS}: names layer 1 twice"),
        ({"layers": [True]}, LAYERS),
        ({"layers": None}, "2 layers is too shallow for the defaults"),
        ({"layers": [-1], "format": "specforge"}, "needs a layer beside -1"),
        ({"file_prefix": "mine"}, "file_prefix: speculators' loader fixes"),
        ({"file_prefix": "../up", "format": "trtllm"}, "file_prefix"),
        ({"sample_rate": 0}, "sample_rate"),
        ({"output_directory": ""}, "output_directory: '' is no path"),
        ({"output_directory": "/dev/null/states"}, "output_directory: cannot write there"),
    ],
)
def test_bad_options_are_refused_by_name(tiny, tmp_path, config, message):
    with pytest.raises(StartupError, match=message):
        make_llm(tiny, **capturing(tmp_path, **config))
    assert not list(tmp_path.iterdir())


def test_a_replica_that_only_decodes_or_prefills_is_refused(tiny, tmp_path):
    for side in ("decode", "prefill"):
        with pytest.raises(StartupError, match="save_hidden_states_config: with kv_transfer_config"):
            options_of(side, {"model": tiny, **capturing(tmp_path)})


def test_other_data_in_the_directory_is_refused_and_kept(tiny, tmp_path):
    (tmp_path / "data_20.pt").write_text("theirs")
    with pytest.raises(StartupError, match=r"holds 'data_20\.pt', which no capture\.json accounts for"):
        make_llm(tiny, **capturing(tmp_path, format="trtllm"))
    make_llm(tiny, **capturing(tmp_path))
    with pytest.raises(StartupError, match=rf"whose {LAYERS} is \[0, 1\], and this one's is \[1\]"):
        make_llm(tiny, **capturing(tmp_path, [1]))
    assert (tmp_path / "data_20.pt").read_text() == "theirs"
