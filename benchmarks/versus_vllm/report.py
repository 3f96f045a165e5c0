"""Makes Markdown tables and a plot from the results of `python -m benchmarks.versus_vllm`."""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from .cells import CELLS
from .plot import Spread, save_plot
from .rows import ROWS

# One round of a cell: each server's figures, by its name.
Turns = dict[str, dict[str, Any]]


class Results(NamedTuple):
    rounds: dict[tuple[str, str], list[Turns]]  # by row and cell
    setting: str
    failures: list[str]


def speed_ratio(cell: str, turns: Turns) -> float:
    """Above 1, Outrider is faster."""
    figure = CELLS[cell].figure
    ours, theirs = turns["outrider"][figure], turns["vllm"][figure]
    return ours / theirs if figure == "tokens_per_s" else theirs / ours


def read_results(paths: Iterable[Path]) -> Results:
    records = defaultdict(list)
    for path in paths:
        # A killed run may leave half a line after the last line break.
        for record in map(json.loads, path.read_text().split("\n")[:-1]):
            records[record["kind"]].append(record)
    runs = {"{device}, torch {torch}, Triton {triton}, {size} size".format(**run) for run in records["run"]}
    if len(runs) != 1:
        raise ValueError(f"the files must hold runs of one setting, and hold {sorted(runs)}")
    rounds = defaultdict(list)
    for record in records["cell"]:
        if len(record["turns"]) == 2 and not record["compiled"]:
            rounds[record["row"], record["cell"]].append(record["turns"])
    versions = sorted({str(each["version"]) for each in records["server"] if each["server"] == "vllm"})
    setting = f"vLLM {' and '.join(versions)}, {runs.pop().removesuffix(', full size')}"
    return Results(dict(rounds), setting, ["{row}: {problem}".format(**each) for each in records["failure"]])


def spread(cell: str, rounds: list[Turns]) -> Spread:
    ratios = [speed_ratio(cell, turns) for turns in rounds]
    return Spread(median(ratios), min(ratios), max(ratios))


def _ratio_text(cell: str, rounds: list[Turns]) -> str:
    ratio, low, high = spread(cell, rounds)
    text = f"**{ratio:.2f}**" if round(ratio, 2) < 1 else f"{ratio:.2f}"
    return f"{text} ({low:.2f} to {high:.2f})" if len(rounds) > 1 else f"{text} (one round)"


def _both_text(figure: str | None, cell: str, rounds: list[Turns]) -> str:
    """Without a `figure`, the one that the cell compares."""
    texts = []
    for server in ("outrider", "vllm"):
        values = [value for turns in rounds if (value := turns[server][figure or CELLS[cell].figure]) is not None]
        texts.append("-" if not values else f"{median(values):{',.0f' if median(values) >= 100 else '.3g'}}")
    return "" if texts == ["-", "-"] else " / ".join(texts)


_TABLES: dict[str, Callable[[str, list[Turns]], str]] = {
    "Outrider's speed over vLLM's: the median of the rounds, and their range. Bold is behind.": _ratio_text,
    "Outrider / vLLM: tokens a second; for a prompt, TTFT in ms; for the agent, seconds.": partial(_both_text, None),
    "Outrider / vLLM: p99 of TTFT in ms.": partial(_both_text, "ttft_p99_ms"),
    "Outrider / vLLM: p99 of the time between streamed chunks in ms.": partial(_both_text, "itl_p99_ms"),
    "Outrider / vLLM: acceptance length.": partial(_both_text, "acceptance_length"),
}


def _table(results: Results, text_of: Callable[[str, list[Turns]], str]) -> str:
    texts = {(row, cell): text for (row, cell), rounds in results.rounds.items() if (text := text_of(cell, rounds))}
    rows = [row for row in ROWS if any((row, cell) in texts for cell in CELLS)]
    cells = [cell for cell in CELLS if any((row, cell) in texts for row in rows)]
    lines = [["model", *(CELLS[cell].title for cell in cells)], ["---"] * (1 + len(cells))]
    lines += [[ROWS[row].title, *(texts.get((row, cell), "") for cell in cells)] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def markdown(results: Results) -> str:
    parts = [f"{results.setting}. Only SmolLM2 has real weights, and a draft head's acceptance is imposed."]
    parts += [f"{caption}\n\n{table}" for caption, text_of in _TABLES.items() if (table := _table(results, text_of))]
    return "\n\n".join([*parts, *(f"Failed: {failure}" for failure in results.failures)])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.versus_vllm.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="the rounds of all of them count together")
    parser.add_argument("--plot", type=Path, help="an SVG or PNG file to write")
    args = parser.parse_args()
    try:
        results = read_results(args.files)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(markdown(results))
    if args.plot and results.rounds:
        spreads = {(row, cell): spread(cell, rounds) for (row, cell), rounds in results.rounds.items()}
        save_plot(spreads, results.setting, args.plot)


if __name__ == "__main__":
    main()
