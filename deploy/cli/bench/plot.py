"""The runs' figures as one picture."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .figures import Run

_PANELS: dict[str, Callable[[Run], float]] = {
    "tokens a second": lambda run: run.tokens_per_second,
    "first token, median ms": lambda run: run.first_token.median_ms,
    "per token, median ms": lambda run: run.per_token.median_ms if run.per_token else math.nan,
}


def save_plot(plain: Sequence[Run], drafted: Sequence[Run], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 7), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = [figure.add_subplot(2, 2, number) for number in range(1, 5)]
    clients = [str(run.concurrency) for run in plain]
    for panel, (name, value_of) in zip(panels, _PANELS.items(), strict=False):
        for label, runs in (("speculation off", plain), ("speculation on", drafted)):
            panel.plot(clients, [value_of(run) for run in runs], marker="o", label=label)
        panel.set(title=name, xlabel="clients", ylim=(0, 1.05 * panel.get_ylim()[1]))
    for run in drafted:
        positions = range(1, len(run.acceptance_by_position) + 1)
        panels[-1].plot(positions, run.acceptance_by_position, marker="o", label=f"{run.concurrency} at a time")
    panels[-1].set(title="accepted, of the steps with drafts", xlabel="draft position", ylim=(0, 1.05))
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for panel in (panels[0], panels[-1]):
        panel.legend()
    figure.savefig(path, dpi=120)
