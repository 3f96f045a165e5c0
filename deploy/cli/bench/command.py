"""Runs the same requests against a server without speculation and one with it, and reports both."""

import json
import signal
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ....engine.config.options import Options, parse_options
from ....engine.config.vllm_options import normalize_vllm_options
from ....engine.requests.errors import RequestError
from ....models.errors import StartupError
from ..exit_codes import DONE, FOUND_FAULT
from ..prompt_file import Item, as_chat, read_prompts, without_answer
from .clients import Reply, RequestFailed, ask_all
from .figures import Run, summarise, table
from .server import read_metrics, serving
from .settings import BenchSettings

VERSION = 1
_RESULTS, _PLOT, _LOG = "results.json", "plot.png", "servers.log"
_WARM_UP_TOKENS = 16


def _encode(items: list[Item], options: Options, settings: BenchSettings) -> tuple[list[list[int]], str]:
    """The prompts that leave room for an answer, and the device."""
    from ....engine.startup.resolve import resolve
    from ....engine.text.prompts import PromptEncoder

    config = resolve(options)
    encoder, prompts = PromptEncoder(config.pinned_options), []
    for line, content in items:
        content = as_chat(content, bool(encoder.tokenizer.chat_template))
        try:
            if isinstance(content, str):
                token_ids = encoder.encode(content)
            else:
                token_ids = encoder.encode_prompt(encoder.chat_prompt(without_answer(content)))
            if len(token_ids) + settings.max_tokens > config.max_model_len:
                raise RequestError(f"its {len(token_ids)} tokens and max_tokens exceed max_model_len.")
            prompts.append(token_ids)
        except RequestError as error:
            print(f"line {line} is skipped: {error}", file=sys.stderr)
    if not prompts:
        raise StartupError(f"no prompt of {settings.prompts!r} can be used. See the lines named above.")
    return prompts, f"{config.device} in {config.dtype}"


def _bodies(prompts: list[list[int]], settings: BenchSettings, concurrency: int) -> list[dict[str, Any]]:
    """Spread over the file. A repeated prompt gets another salt, so that no cache or drafter remembers it."""
    count, fields = settings.requests_for(concurrency), ("max_tokens", "temperature", "ignore_eos")
    places = (divmod(index * max(count, len(prompts)) // count, len(prompts)) for index in range(count))
    common = settings.model_dump(include=set(fields))
    return [
        {**common, "prompt": prompts[place], "seed": seed, "cache_salt": f"{concurrency} {lap}"}
        for seed, (lap, place) in enumerate(places)
    ]


def _measure(
    given: dict[str, Any], depth: int, prompts: list[list[int]], settings: BenchSettings, progress: tqdm
) -> list[tuple[Run, list[Reply]]]:
    options, name = {key: value for key, value in given.items() if key != "model"}, "on" if depth else "off"
    measured = []
    progress.set_description(f"speculation {name}, starting")
    with serving(given["model"], options, Path(settings.output_directory, _LOG)) as url:
        for concurrency in sorted(set(settings.concurrency)):
            progress.set_description(f"speculation {name}, {concurrency} at a time")
            bodies = _bodies(prompts, settings, concurrency)
            warm_up = {"max_tokens": min(_WARM_UP_TOKENS, settings.max_tokens), "cache_salt": "warm-up"}
            ask_all(url, [bodies[0] | warm_up] * concurrency, concurrency)
            before = read_metrics(url)
            replies = ask_all(url, bodies, concurrency, progress.update)
            risen = {series: value - before.get(series, 0) for series, value in read_metrics(url).items()}
            measured.append((summarise(replies, concurrency, risen, depth), replies))
    return measured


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
    if options.api_key:
        raise StartupError("option api_key: the servers are this command's own, and on loopback. Remove it.")
    if (speculation := options.speculative_config) is None:
        raise StartupError("option speculative_config: there is no drafter to compare with plain decoding. Give one.")
    items = read_prompts(settings.prompts)
    _prepare_directory(folder)
    prompts, device = _encode(items, options, settings)
    # So that the server is stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tqdm(total=2 * sum(map(settings.requests_for, set(settings.concurrency))), unit="request") as progress:
            measure = partial(_measure, prompts=prompts, settings=settings, progress=progress)
            # The server that is likelier to fail goes first.
            on = measure(given, speculation.num_speculative_tokens)
            off = measure(given | {"speculative_config": None}, 0)
    except (RequestFailed, OSError) as failure:
        print(f"outrider: a request failed: {failure}. The log is {str(folder / _LOG)!r}.", file=sys.stderr)
        return FOUND_FAULT
    for (run, replies), (_, plain_replies) in zip(on, off, strict=True):
        run.equal_answers = sum(a.token_ids == b.token_ids for a, b in zip(replies, plain_replies, strict=True))

    from .plot import save_plot

    notes = ["random weights"] if options.load_format == "dummy" else []
    if speculation.synthetic_rates is not None:
        notes.append("synthetic acceptance")
    title = ", ".join([f"{options.served_model_name[0]} on {device}", *notes])
    plain, drafted = ([run for run, _ in each] for each in (off, on))
    print(f"{title}\n\n{table(plain, drafted)}")
    inputs = {"options": options.model_dump(exclude_defaults=True), "settings": settings.model_dump()}
    results = {"version": VERSION, "title": title, **inputs, "runs": [asdict(run) for run in plain + drafted]}
    (folder / _RESULTS).write_text(json.dumps(results, indent=2) + "\n")
    save_plot(plain, drafted, title, folder / _PLOT)
    print(f"\n{_RESULTS} and {_PLOT} are in {str(folder)!r}.")
    return DONE
