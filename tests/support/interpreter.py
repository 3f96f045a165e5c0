"""Adjusts Triton's interpreter."""

from dataclasses import replace

import numpy as np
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


def _storage_bounds(argument):
    if isinstance(argument, tuple):
        for part in argument:
            yield from _storage_bounds(part)
    elif isinstance(argument, torch.Tensor) and (storage := argument.untyped_storage()).nbytes():
        yield storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def refuse_stray_addresses():
    """An access outside a launch's tensors mostly goes unnoticed on a CPU, and can end the process on a GPU."""
    builder, edges = interpreter.InterpreterBuilder, None
    to_host, load, store = (
        interpreter.GridExecutor._init_args_hst,
        builder.create_masked_load,
        builder.create_masked_store,
    )

    def note_bounds(executor, *given):
        nonlocal edges
        arguments, options = to_host(executor, *given)
        edges = np.array(sorted(set(_storage_bounds((*arguments, *options.values())))), np.uint64).ravel()
        return arguments, options

    def check(pointers, mask):
        addresses, is_used = np.broadcast_arrays(pointers.data, mask.data.astype(bool))
        # Starts and ends alternate, so an address inside a tensor has an odd number of them at or below it.
        if not (edges.searchsorted(addresses[is_used], "right") & 1).all():
            raise IndexError("an address lies outside the kernel's tensors")

    def checked_load(self, pointers, mask, *rest):
        check(pointers, mask)
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        check(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    interpreter.GridExecutor._init_args_hst = note_bounds
    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
