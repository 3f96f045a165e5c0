"""Marks Triton compiles on the status board, so that the watchdog does not take one for a hang."""

from typing import Any

from triton import knobs

from ..supervision.board import ACTIVITY, Activity, StatusBoard


def show_compiles(board: StatusBoard) -> None:
    """For the whole process."""

    def switch(old: Activity, new: Activity) -> Any:
        def hook(**_: Any) -> None:
            if board.words[ACTIVITY] == old:
                board.show(new)

        return hook

    knobs.runtime.jit_cache_hook = switch(Activity.RUNNING, Activity.COMPILING)
    knobs.runtime.jit_post_compile_hook = switch(Activity.COMPILING, Activity.RUNNING)
