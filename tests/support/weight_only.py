"""Random matrices in each form that the weight-only kernels take."""

import torch

from outrider.kernels.linear.matrix import stack_experts
from outrider.kernels.linear.weight_only.matrix import Codes
from outrider.kernels.moe.fused_moe import ExpertWeights
from tests.support.tensors import DEVICE

# The encoding, the group size, and whether there are zero points.
FORMS = {
    "int4": ("int4", 128, False),
    "int4-zero-points": ("int4", 128, True),
    "int4-64": ("int4", 64, False),
    "int4-32": ("int4", 32, False),
    "int4-32-zero-points": ("int4", 32, True),
    "nvfp4": ("nvfp4", 16, False),
    "mxfp4": ("mxfp4", 32, False),
    "fp8": ("fp8", 128, False),
}


def random_codes(name, outputs, inputs, seed=0):
    """Every code occurs. The scales are exact in each dtype, and keep a product's outputs near 1."""
    (encoding, group_size, has_zero_points), generator = FORMS[name], torch.Generator().manual_seed(seed)
    groups = (outputs, -(-inputs // group_size))

    def below(limit, *shape):
        return torch.randint(limit, shape, generator=generator, dtype=torch.uint8).to(DEVICE)

    codes, output_scales = below(16, outputs, inputs), None
    scales = (8 + below(8, *groups)) * 2.0 ** -(9.0 + below(3, *groups))
    if encoding == "fp8":
        # The two codes that end in seven ones are NaN.
        codes, scales = below(127, outputs, inputs) | below(2, outputs, inputs) << 7, scales / 21
    elif encoding == "nvfp4":
        scales, output_scales = below(127, *groups).view(torch.float8_e4m3fn).float(), (3 + below(4, outputs)) / 3e4
    elif encoding == "mxfp4":
        scales = 2.0 ** -(5.0 + below(4, *groups))
    return Codes(encoding, codes, group_size, scales, below(16, *groups) if has_zero_points else None, output_scales)


def random_experts(name, count, hidden_size, width, dtype, is_gated=True):
    """Packed, and in float32."""
    shapes = [((1 + is_gated) * width, hidden_size), (hidden_size, width)]
    both = [[random_codes(name, *shape, seed) for seed in range(count)] for shape in shapes]
    packed = (stack_experts((each.packed(dtype) for each in codes), count, dtype) for codes in both)
    wide = (torch.stack([each.dequantized(torch.float32).cpu() for each in codes]) for codes in both)
    return ExpertWeights(*packed), ExpertWeights(*wide)
