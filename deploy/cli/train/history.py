"""What the runs on one folder have done: the prompts that are learnt, and the acceptance over time, with its plot."""

import io
import os
from pathlib import Path

import msgspec
from matplotlib.figure import Figure

from ....engine.training.folder import write_private
from ....models.errors import StartupError

HISTORY_FILE, PLOT_FILE = "train.json", "acceptance.png"
_VERSION = 1


class Point(msgspec.Struct):
    seconds: float  # over all runs
    steps: int
    head_version: int
    length: float
    loss: float


class History(msgspec.Struct):
    version: int = _VERSION
    learnt: list[str] = []  # digests of prompts
    points: list[Point] = []


def read_history(folder: Path) -> History:
    try:
        history = msgspec.json.decode((folder / HISTORY_FILE).read_bytes(), type=History)
    except FileNotFoundError:
        return History()
    except (OSError, msgspec.DecodeError) as error:
        raise StartupError(
            f"{folder / HISTORY_FILE} cannot be read ({error}). Remove it, to use all prompts again."
        ) from None
    if history.version != _VERSION:
        raise StartupError(
            f"{folder / HISTORY_FILE} has version {history.version}, and this Outrider reads {_VERSION}. Upgrade it."
        )
    return history


def save_history(folder: Path, history: History, title: str) -> None:
    for name, contents in ((HISTORY_FILE, msgspec.json.encode(history)), (PLOT_FILE, _plot(history, title))):
        write_private(partial := folder / f".{name}", contents)
        os.replace(partial, folder / name)


def _plot(history: History, title: str) -> bytes:
    figure, picture = Figure(figsize=(8, 4.5), layout="constrained"), io.BytesIO()
    figure.suptitle(title, parse_math=False)
    panel = figure.add_subplot(xlabel="minutes", ylabel="acceptance length on held-out answers")
    panel.plot([each.seconds / 60 for each in history.points], [each.length for each in history.points], marker="o")
    panel.set(xlim=0, ylim=1)
    panel.grid(alpha=0.3)
    figure.savefig(picture, format="png", dpi=120)
    return picture.getvalue()
