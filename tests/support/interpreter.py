"""Spares Triton's interpreter work that changes no result, which is half of its time or more."""

from dataclasses import replace

from triton.runtime import interpreter


def spare_needless_work():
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
