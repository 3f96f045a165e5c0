"""Reads what was captured, as each trainer would, and holds it against transformers."""

from functools import cache
from pathlib import Path

import pyarrow as pa
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

LAYERS = "eagle3_layers_to_capture"


def capturing(folder, layers=(0, 1), **config):
    return {"save_hidden_states_config": {"output_directory": str(folder), LAYERS: layers and list(layers), **config}}


def read_records(folder):
    """Of the default format: (token ids, loss mask, states) for each row of the dataset."""
    shards = sorted(Path(folder).glob("data-*.arrow"))
    rows = [row for shard in shards for row in pa.ipc.open_stream(shard.read_bytes()).read_all().to_pylist()]
    assert len(list(Path(folder).glob("hidden_states/*"))) == len(rows)
    records = []
    for number, row in enumerate(rows):
        saved = load_file(f"{folder}/hidden_states/hs_{number}.safetensors")
        assert saved["token_ids"].tolist() == row["input_ids"] and row["seq_len"] == len(row["input_ids"])
        records.append((row["input_ids"], row["loss_mask"], saved["hidden_states"]))
    return records


@cache
def _body(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).model


@torch.no_grad()
def reference_states(model, token_ids):
    """The state that leaves each layer, and then the one after the final norm."""
    body, before_norm = _body(model), []
    with (getattr(body, "norm", None) or body.norm_f).register_forward_pre_hook(
        lambda _, args: before_norm.append(args[0])
    ):
        _, *inner, final = body(torch.tensor([token_ids]), output_hidden_states=True, use_cache=False).hidden_states
    return torch.stack([*inner, *before_norm, final], 2)[0]


def assert_states(states, model, token_ids, columns):
    torch.testing.assert_close(states, reference_states(model, token_ids)[:, columns], atol=2e-4, rtol=2e-4)


def assert_captured(folder, model, prompts, outputs, layers=(0, 1)):
    """The folder holds these requests, each once, and no other."""
    records = read_records(folder)
    pairs = zip(prompts, outputs, strict=True)
    expected = [(prompt + output[:-1], [False] * len(prompt) + [True] * (len(output) - 1)) for prompt, output in pairs]
    assert sorted(record[:2] for record in records) == sorted(expected)
    for token_ids, _, states in records:
        assert_states(states, model, token_ids, [*layers, -2])
    assert not list(Path(folder).glob(".outrider/writers/*/*/*")) + list(Path(folder).glob(".outrider/staged/*"))


def assert_same_records(folder, expected_folder):
    """In any order. Real models' states have a few values in the thousands, so the bound goes by each row's norm."""
    found, expected = (sorted(read_records(each), key=lambda record: record[0]) for each in (folder, expected_folder))
    assert [record[:2] for record in found] == [record[:2] for record in expected] != []
    for (*_, states), (*_, wanted) in zip(found, expected, strict=True):
        assert ((states - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max() < 1e-4
