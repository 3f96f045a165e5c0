"""The runs' figures as text."""

from collections.abc import Sequence

from .figures import Latency, Run, SpeedUp

_COLUMNS = (
    *("clients", "server", "tokens/s", "speed-up", "first token", "per token", "inter-token"),
    *("steps drafted", "acceptance length", "equal"),
)


def _latency(latency: Latency | None) -> str:
    return f"{latency.median_ms:.1f} / {latency.p99_ms:.1f}" if latency else "-"


def _speed_up(gain: SpeedUp) -> str:
    interval = "" if gain.low is None else f" ({gain.low:.2f} to {gain.high:.2f})"
    return f"{'noise: ' if gain.noise else ''}{gain.ratio:.2f}x{interval}"


def _cells(run: Run) -> list[str]:
    rates = run.round_tokens_per_second
    return [
        str(run.concurrency),
        run.server,
        f"{run.tokens_per_second:.1f}" + (f" ({min(rates):.1f} to {max(rates):.1f})" if rates[1:] else ""),
        _speed_up(run.speed_up) if run.speed_up else "",
        *map(_latency, (run.first_token, run.per_token, run.inter_token)),
        f"{run.drafted_share:.0%}" if run.speculation else "",
        f"{run.acceptance_length:.2f}" if run.acceptance_length else "",
        "" if run.equal_answers is None else f"{run.equal_answers}/{run.requests}",
    ]


def table(runs: Sequence[Run]) -> str:
    ordered = sorted(runs, key=lambda run: run.concurrency)
    lines = [list(_COLUMNS), *map(_cells, ordered)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = ["  ".join(map(str.rjust, line, widths)).rstrip() for line in lines]
    text.append("\nIn brackets are the rounds' range of tokens/s, and the speed-up's 95% confidence interval.")
    text.append("Latencies are in ms, as median / 99th percentile.")
    for run in ordered:
        name = f"{run.server}, {run.concurrency} at a time"
        if run.acceptance_length:
            text.append(
                f"Acceptance by position of {name}: " + " ".join(f"{x:.2f}" for x in run.acceptance_by_position)
            )
        if run.speed_up and run.speed_up.noise:
            text.append(f"The speed-up of {name}, may be noise: {run.speed_up.noise}.")
    if any(run.speed_up and run.speed_up.noise for run in runs):
        text.append("For a surer result, use a quiet machine, or raise --repeats or --num-requests.")
    return "\n".join(text)
