"""The ratios as one picture: a panel for each cell, and a line for each row."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from .cells import CELLS
from .rows import ROWS

_AHEAD, _BEHIND = "#1f6fb4", "#d9650f"
_TICKS = (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4)


class Spread(NamedTuple):
    median: float
    low: float
    high: float


def save_plot(spreads: Mapping[tuple[str, str], Spread], setting: str, path: Path) -> None:
    """`spreads` is by row and cell."""
    rows = [row for row in ROWS if any((row, cell) in spreads for cell in CELLS)]
    cells = [cell for cell in CELLS if any((row, cell) in spreads for row in rows)]
    figure = Figure(figsize=(max(8, 2.8 + 1.4 * len(cells)), 1.5 + 0.42 * len(rows)), layout="constrained")
    figure.suptitle("Outrider's speed over vLLM's (right of the line is faster)", fontweight="bold")
    note = f"Median and range of the rounds. {setting}.\nRandom weights except SmolLM2; a head's acceptance is imposed."
    figure.supxlabel(note, fontsize=8, color="dimgray")
    panels = figure.subplots(1, len(cells), sharey=True, squeeze=False)[0]
    # One scale for all panels, so that equal bars are equal gains.
    low, high = min(0.9, *(each.low for each in spreads.values())), max(1.1, *(each.high for each in spreads.values()))
    margin = (high / low) ** 0.12
    for panel, cell in zip(panels, cells, strict=True):
        panel.axvline(1, color="black", linewidth=0.8)
        for place, row in enumerate(rows):
            if spread := spreads.get((row, cell)):
                color = _AHEAD if round(spread.median, 2) >= 1 else _BEHIND
                panel.barh(place, spread.median - 1, left=1, height=0.3, color=color, alpha=0.3)
                panel.hlines(place, spread.low, spread.high, color=color)
                panel.plot(spread.median, place, "o", color=color, markersize=4)
                backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
                panel.text(spread.median, place - 0.24, f"{spread.median:.2f}", ha="center", fontsize=8, bbox=backing)
        panel.set_title(CELLS[cell].title, fontsize=9)
        panel.set_xscale("log")
        panel.minorticks_off()
        panel.set_xticks(_TICKS, [f"{tick:g}" for tick in _TICKS])
        panel.set(xlim=(low / margin, high * margin), ylim=(len(rows) - 0.5, -0.7))
        panel.set_yticks(range(len(rows)), [ROWS[row].title for row in rows], fontsize=9)
        panel.tick_params(axis="x", labelsize=8)
        panel.tick_params(axis="y", length=0)
        panel.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=150)
