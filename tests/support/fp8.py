"""Rewrites a checkpoint in FP8, beside a float32 twin that holds the values it stands for."""

import re
import shutil
from itertools import product
from typing import NamedTuple

import torch

from tests.support.heads import edit_config, edit_weights

# As published: embeddings, routers and the MTP head's joining matrix stay as they are.
QUANTISED = re.compile(r"((?<!eh)(?<!weights)_proj|_with_mqa|_qkvz?|_z|\.w[123k]|\.wq_b|^fc)\.weight$")


class Form(NamedTuple):
    settings: dict
    block: tuple  # None stands for a whole axis
    suffix: str
    scale_dtype: torch.dtype = torch.float32
    is_squeezed: bool = False


def by_block(rows, columns):
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    return Form(settings | {"weight_block_size": [rows, columns]}, (rows, columns), "_scale_inv")


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", **weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


FORMS = {
    # No size of the tiny models is a multiple of these, so last blocks are short.
    "block": by_block(7, 11),
    "tensor": Form({"quant_method": "fp8", "activation_scheme": "static"}, (None, None), "_scale", is_squeezed=True),
    "channel": Form(compressed(strategy="channel"), (1, None), "_scale", torch.bfloat16),
}


def _quantise(weight, form):
    """One block at a time, so that it shares no indexing with the loader."""
    rows, columns = (size or whole for size, whole in zip(form.block, weight.shape, strict=True))
    tops, lefts = range(0, len(weight), rows), range(0, weight.shape[1], columns)
    stored, meant = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    scales = torch.empty(len(tops), len(lefts), dtype=form.scale_dtype)
    for (row, top), (column, left) in product(enumerate(tops), enumerate(lefts)):
        place = (slice(top, top + rows), slice(left, left + columns))
        scales[row, column] = weight[place].abs().max().clamp(min=1e-6) / 448
        stored[place] = (weight[place] / scales[row, column].float()).clamp(-448, 448)
        meant[place] = stored[place].float() * scales[row, column].float()
    return stored, scales.squeeze() if form.is_squeezed else scales, meant


def save_fp8(source, folder, form):
    """Returns the FP8 checkpoint, and its twin."""
    fp8, twin = (shutil.copytree(source, folder / name) for name in ("fp8", "twin"))
    meant = {}

    def quantise(tensors):
        for name in [name for name in tensors if QUANTISED.search(name)]:
            tensors[name], tensors[name + form.suffix], meant[name] = _quantise(tensors[name].float(), form)
            if form.settings.get("activation_scheme") == "static":
                tensors[name.removesuffix("weight") + "input_scale"] = torch.tensor(0.5)

    edit_config(edit_weights(fp8, quantise), quantization_config=form.settings)
    assert meant
    return str(fp8), edit_weights(twin, lambda tensors: tensors.update(meant))
