"""Runs the same requests against several servers, with and without speculation, and reports them."""

import json
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ....engine.config.options import Options, parse_options
from ....engine.config.vllm_options import normalize_vllm_options
from ....engine.requests.errors import RequestError
from ....models.errors import StartupError
from ..exit_codes import DONE, FOUND_FAULT
from ..prompt_file import Item, as_chat, read_prompts, without_answer
from .clients import RequestFailed
from .contenders import Lineup, OwnServers, running_servers
from .figures import Run, count_equal, speed_up, summarise
from .rounds import run_rounds
from .settings import BenchSettings
from .table import table

VERSION = 1
_RESULTS, _PLOT, _LOG = "results.json", "plot.png", "servers.log"


def _encode(items: list[Item], options: Options, settings: BenchSettings, max_model_len: int | None) -> list[list[int]]:
    """The prompts that leave room for an answer."""
    from ....engine.text.prompts import PromptEncoder

    encoder, prompts = PromptEncoder(options), []
    for line, content in items:
        content = as_chat(content, bool(encoder.tokenizer.chat_template))
        try:
            if isinstance(content, str):
                token_ids = encoder.encode(content)
            else:
                token_ids = encoder.encode_prompt(encoder.chat_prompt(without_answer(content)))
            if max_model_len and len(token_ids) + settings.max_tokens > max_model_len:
                raise RequestError(f"its {len(token_ids)} tokens and max_tokens exceed max_model_len.")
            prompts.append(token_ids)
        except RequestError as error:
            print(f"line {line} is skipped: {error}", file=sys.stderr)
    if not prompts:
        raise StartupError(f"no prompt of {settings.prompts!r} can be used. See the lines named above.")
    return prompts


def _measure(lineup: Lineup, prompts: list[list[int]], settings: BenchSettings) -> list[Run]:
    """The baseline's runs come first."""
    turns, loads = run_rounds(lineup, prompts, settings), sorted(set(settings.concurrency))
    runs = [summarise(each, load, turns[each.name, load]) for each in lineup.contenders for load in loads]
    for run in runs[len(loads) :]:
        baseline = runs[loads.index(run.concurrency)]
        run.equal_answers = count_equal(turns[run.server, run.concurrency], turns[baseline.server, run.concurrency])
        run.speed_up = speed_up(run, baseline, is_same_engine=not settings.urls)
    return runs


def _prepare_directory(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if taken := [name for name in (_RESULTS, _PLOT) if (folder / name).exists()]:
            raise StartupError(f"option output_directory: {str(folder)!r} holds a {taken[0]}. Choose another.")
        (folder / _LOG).touch()
    except OSError as error:
        raise StartupError(f"option output_directory: cannot write to {str(folder)!r} ({error.strerror}).") from None


def run_bench(given: dict[str, Any]) -> int:
    settings = BenchSettings.parse({name: given.pop(name) for name in BenchSettings.model_fields if name in given})
    given = normalize_vllm_options(given)
    options, folder = parse_options(given), Path(settings.output_directory)
    items = read_prompts(settings.prompts)
    _prepare_directory(folder)
    if settings.urls:
        lineup = running_servers(options, settings)
        prompts = _encode(items, options, settings, lineup.max_model_len)
    else:
        servers = OwnServers(given, settings)
        prompts = _encode(items, servers.configs[0].pinned_options, settings, servers.max_model_len)
        lineup = servers.lineup(max(map(len, prompts)) + settings.max_tokens, folder / _LOG)
    # So that the servers are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        runs = _measure(lineup, prompts, settings)
    except (RequestFailed, OSError) as failure:
        log = "" if settings.urls else f" The log is {str(folder / _LOG)!r}."
        print(f"outrider: a request failed: {failure}.{log}", file=sys.stderr)
        return FOUND_FAULT

    from .plot import save_plot

    print(f"{lineup.title}\n\n{table(runs)}")
    inputs = {
        "options": options.model_dump(exclude_defaults=True, exclude={"api_key"}),
        "settings": settings.model_dump(),
    }
    results = {"version": VERSION, "title": lineup.title, **inputs, "runs": list(map(asdict, runs))}
    (folder / _RESULTS).write_text(json.dumps(results, indent=2) + "\n")
    save_plot(runs, lineup.title, folder / _PLOT)
    print(f"\n{_RESULTS} and {_PLOT} are in {str(folder)!r}.")
    return DONE
