"""Adjusts Triton's interpreter."""

from dataclasses import replace

import torch
import triton.language as tl
from triton.runtime import interpreter


def round_to_fp8_as_a_gpu_does():
    """Its own rounding takes halves upwards, and loses a carry into the exponent."""
    convert = interpreter._convert_float

    def converting(values, source, target, rounding):
        if (source, target) == (tl.float32, tl.float8e4nv):
            return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        if (source, target) == (tl.float8e4nv, tl.float16):
            return torch.tensor(values).view(torch.float8_e4m3fn).half().numpy()
        return convert(values, source, target, rounding)

    interpreter._convert_float = converting


def spare_needless_work():
    """Work that changes no result is half of its time or more."""
    # It works out whether each sum overflows, and drops the answer unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the language again at every call of a device function. Once in a launch will do for each module.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*args, **options):
        patched.clear()
        return launch(*args, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
