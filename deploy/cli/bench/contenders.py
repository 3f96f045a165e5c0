"""The servers that a benchmark compares: its own, or ones that are already running. The first is the baseline."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ....engine.config.api_keys import keys_in_force
from ....engine.config.options import Options, parse_options
from ....models.errors import StartupError, first_line
from .clients import Endpoint
from .server import get, serving
from .settings import BenchSettings

if TYPE_CHECKING:
    from ....engine.config.engine_config import EngineConfig

# What a running server's flags would only seem to change.
_READ_FOR_URLS = {
    *("model", "served_model_name", "revision", "tokenizer", "tokenizer_revision", "tokenizer_mode", "download_dir"),
    *("trust_remote_code", "chat_template", "chat_template_content_format", "default_chat_template_kwargs"),
    *("allow_control_tokens", "api_key"),
}


class Contender(NamedTuple):
    name: str
    open: Callable[[], AbstractContextManager[Endpoint]]
    depth: int | None = None  # its most drafts, if that is known


class Lineup(NamedTuple):
    contenders: list[Contender]
    title: str
    max_model_len: int | None
    run_together: bool = True  # or else each is started for each of its turns


def _model_card(endpoint: Endpoint, names: list[str]) -> dict[str, Any]:
    try:
        cards = json.loads(get(f"{endpoint.url}/v1/models", endpoint.headers))["data"]
        return next((card for card in cards if card["id"] in names), cards[0])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise StartupError(
            f"option urls: cannot list the models of {endpoint.url} ({first_line(error)}). Check it, and api_key."
        ) from None


@contextmanager
def _running_server(endpoint: Endpoint) -> Iterator[Endpoint]:
    yield endpoint


def running_servers(options: Options, settings: BenchSettings) -> Lineup:
    if unread := [*sorted(options.model_fields_set - _READ_FOR_URLS), *["drafters"] * bool(settings.drafters)]:
        raise StartupError(
            f"option {unread[0]}: it cannot change a server that is already running. Remove it, or urls."
        )
    keys: list[str | None] = [*keys_in_force(options.api_key)] or [None]
    if len(keys) not in (1, len(settings.urls)):
        raise StartupError("option api_key: give one for all urls, or one for each.")
    contenders, limits = [], []
    for url, key in zip(settings.urls, keys * len(settings.urls), strict=False):
        card = _model_card(Endpoint(url, api_key=key), options.served_model_name)
        contenders.append(Contender(url, partial(_running_server, Endpoint(url, card["id"], key))))
        limits += [limit] if isinstance(limit := card.get("max_model_len"), int) else []
    return Lineup(_numbered(contenders), options.served_model_name[0], min(limits, default=None))


def _numbered(contenders: list[Contender]) -> list[Contender]:
    """Tells equal names apart."""
    counts = Counter(each.name for each in contenders)
    return [
        each._replace(name=f"{each.name} #{number}") if counts[each.name] > 1 else each
        for number, each in enumerate(contenders, 1)
    ]


@contextmanager
def _own_server(given: dict[str, Any], log: Path) -> Iterator[Endpoint]:
    with serving(given["model"], {name: value for name, value in given.items() if name != "model"}, log) as url:
        yield Endpoint(url)


def _blocks_together(configs: list["EngineConfig"]) -> int:
    """The KV blocks that each server can have while all of them share the device."""
    from ....engine.startup.kv_cache_size import affordable_blocks
    from ....engine.startup.memory_estimate import Hardware, MemoryEstimate

    first, hardware = configs[0], Hardware.here(configs[0].device)
    models = [each for config in configs for each in MemoryEstimate(config, hardware).footprints()]
    free_bytes = hardware.free_bytes - sum(each.fixed_bytes for each in models)
    return affordable_blocks(first, [each._replace(free_bytes=free_bytes) for each in models])


class OwnServers:
    """One without speculation, and one for each drafter."""

    def __init__(self, given: dict[str, Any], settings: BenchSettings) -> None:
        from ....engine.startup.resolve import resolve

        if given.get("api_key"):
            raise StartupError("option api_key: the servers are this command's own, and on loopback. Remove it.")
        drafters = [*filter(None, [given.get("speculative_config")]), *settings.drafters]
        if not drafters:
            raise StartupError(
                "option speculative_config: there is no drafter to compare with plain decoding. Give one, or urls."
            )
        self._given = [given | {"speculative_config": drafter} for drafter in (None, *drafters)]
        self.configs = [resolve(options) for options in list(map(parse_options, self._given))]
        self.max_model_len = min(config.max_model_len for config in self.configs)
        self._max_clients = max(settings.concurrency)

    def _request_blocks(self, num_tokens: int) -> int:
        return max(config.cache.request_blocks(num_tokens) for config in self.configs)

    def lineup(self, longest_request: int, log: Path) -> Lineup:
        first, options = self.configs[0], self.configs[0].options
        # Twice the need, since finished requests' blocks are free only a step or two later.
        need = self._request_blocks
        wanted = max(need(first.max_model_len), 2 * self._max_clients * need(longest_request))
        is_sized = options.kv_cache_memory_bytes or options.num_gpu_blocks_override
        run_together = not is_sized and _blocks_together(self.configs) >= wanted
        pool = {"num_gpu_blocks_override": wanted, "max_model_len": self.max_model_len} if run_together else {}
        contenders = [
            Contender(
                config.draft_method or "plain", partial(_own_server, given | pool, log), config.num_speculative_tokens
            )
            for given, config in zip(self._given, self.configs, strict=True)
        ]
        notes = ["random weights"] if options.load_format == "dummy" else []
        if any(config.speculation.synthetic_rates is not None for config in self.configs[1:]):
            notes.append("synthetic acceptance")
        title = ", ".join([f"{first.model_name} on {first.device} in {first.dtype}", *notes])
        return Lineup(_numbered(contenders), title, self.max_model_len, run_together)
