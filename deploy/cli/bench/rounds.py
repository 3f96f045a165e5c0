"""Sends the same requests to each server in turn, for several rounds, so that a drifting machine favours none."""

import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import product
from typing import Any, NamedTuple

from tqdm import tqdm

from .clients import Endpoint, Reply, ask_all
from .contenders import Contender, Lineup
from .server import get, sum_metrics
from .settings import BenchSettings

_WARM_UP_TOKENS = 16


class Turn(NamedTuple):
    replies: list[Reply]
    risen: dict[str, float]  # each metric's increase; empty for a server without metrics


def _bodies(prompts: list[list[int]], settings: BenchSettings, concurrency: int) -> list[dict[str, Any]]:
    """Spread over the file. Each lap of it gets a new salt, so that no cache or drafter remembers a prompt."""
    count, fields = settings.requests_for(concurrency), ("max_tokens", "temperature", "ignore_eos")
    places = (divmod(index * max(count, len(prompts)) // count, len(prompts)) for index in range(count))
    common, salt = settings.model_dump(include=set(fields)), uuid.uuid4().hex
    return [
        {**common, "prompt": prompts[place], "seed": seed, "cache_salt": f"{salt} {lap}"}
        for seed, (lap, place) in enumerate(places)
    ]


def _read_metrics(endpoint: Endpoint) -> dict[str, float]:
    with suppress(OSError, ValueError):
        return sum_metrics(get(f"{endpoint.url}/metrics", endpoint.headers))
    return {}


def _take_turn(endpoint: Endpoint, bodies: list[dict[str, Any]], concurrency: int, progress: tqdm) -> Turn:
    warm_up = {"max_tokens": min(_WARM_UP_TOKENS, bodies[0]["max_tokens"]), "cache_salt": "warm-up"}
    ask_all(endpoint, [bodies[0] | warm_up] * concurrency, concurrency)
    before = _read_metrics(endpoint)
    replies = ask_all(endpoint, bodies, concurrency, progress.update)
    return Turn(replies, {name: value - before.get(name, 0) for name, value in _read_metrics(endpoint).items()})


def _order(lineup: Lineup, loads: list[int], repeats: int) -> Iterator[tuple[Contender, int]]:
    """Every other round runs backwards. The first does, since a server with a drafter is the likelier to fail."""
    for number in range(repeats):
        contenders = lineup.contenders if number % 2 else lineup.contenders[::-1]
        if lineup.run_together:
            yield from ((contender, load) for load in loads for contender in contenders)
        else:
            yield from product(contenders, loads)


def run_rounds(lineup: Lineup, prompts: list[list[int]], settings: BenchSettings) -> dict[tuple[str, int], list[Turn]]:
    """By the server's name and the number of clients."""
    loads, endpoints = sorted(set(settings.concurrency)), dict[str, Endpoint]()
    turns: dict[tuple[str, int], list[Turn]] = defaultdict(list)
    total = len(lineup.contenders) * settings.repeats * sum(map(settings.requests_for, loads))
    with tqdm(total=total, unit="request") as progress, ExitStack() as servers:
        for contender, load in _order(lineup, loads, settings.repeats):
            if contender.name not in endpoints:
                if not lineup.run_together:
                    servers.close()
                    endpoints.clear()
                # All start before any is timed, so that each has the same neighbours in every round.
                for each in lineup.contenders[::-1] if lineup.run_together else [contender]:
                    progress.set_description(f"{each.name}, starting")
                    endpoints[each.name] = servers.enter_context(each.open())
            progress.set_description(f"{contender.name}, {load} at a time")
            turn = _take_turn(endpoints[contender.name], _bodies(prompts, settings, load), load, progress)
            turns[contender.name, load].append(turn)
    return turns
