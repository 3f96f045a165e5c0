"""The runs' figures as one picture."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .figures import Run

_PANELS: dict[str, Callable[[Run], float]] = {
    "tokens a second, with the range of the rounds": lambda run: run.tokens_per_second,
    "first token, median ms": lambda run: run.first_token.median_ms,
    "per token, median ms": lambda run: run.per_token.median_ms if run.per_token else math.nan,
}


def save_plot(runs: Sequence[Run], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 7), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = [figure.add_subplot(2, 2, number) for number in range(1, 5)]
    for server in dict.fromkeys(run.server for run in runs):
        own = [run for run in runs if run.server == server]
        clients, label = [str(run.concurrency) for run in own], server.replace("$", r"\$")
        for panel, value_of in zip(panels, _PANELS.values(), strict=False):
            [line] = panel.plot(clients, list(map(value_of, own)), marker="o", label=label)
        slowest, fastest = ([pick(run.round_tokens_per_second) for run in own] for pick in (min, max))
        panels[0].vlines(clients, slowest, fastest, color=line.get_color())
        for run in (run for run in own if run.speculation):
            positions = range(1, len(run.acceptance_by_position) + 1)
            panels[-1].plot(
                positions, run.acceptance_by_position, marker="o", label=f"{label}, {run.concurrency} at a time"
            )
    for panel, name in zip(panels, _PANELS, strict=False):
        panel.set(title=name, xlabel="clients", ylim=(0, 1.05 * panel.get_ylim()[1]))
    panels[-1].set(title="accepted, of the steps with drafts", xlabel="draft position", ylim=(0, 1.05))
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for panel in (panels[0], panels[-1]):
        if panel.lines:
            panel.legend()
    figure.savefig(path, dpi=120)
