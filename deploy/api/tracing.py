"""Request tracing: a request's id, its log line, and the server's fingerprint."""

import hashlib
import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from importlib import metadata

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...engine.config.engine_config import EngineConfig
from ...engine.logs import log_event
from ...engine.requests.types import DraftCounts, Origin, Output, Request
from .metrics import count_choices

logger = logging.getLogger("ray.serve")

ID_HEADER = "X-Request-Id"
LONGEST_LOGGED_ID = 200
_OPTIONS_THAT_CHANGE_TEXT = (
    *(
        "model",
        "tokenizer",
        "hf_overrides",
        "batch_invariant",
        "kv_cache_dtype",
        "allow_control_tokens",
        "all2all_backend",
        "all_reduce_backend",
    ),
    *("chat_template", "chat_template_content_format", "default_chat_template_kwargs"),
)


def version() -> str:
    try:
        return metadata.version("outrider")
    except metadata.PackageNotFoundError:
        return "unknown"


def fingerprint(config: EngineConfig) -> str | None:
    """It changes with the settings that can change a seed's text."""
    options, layout = config.options, config.layout
    if options.fingerprint_mode in ("none", "custom"):
        return options.fingerprint_value
    settings = [getattr(options, name) for name in _OPTIONS_THAT_CHANGE_TEXT]
    settings += [
        config.commits.model,
        config.commits.tokenizer,
        config.target.spec.quantization,
        config.dtype,
        config.device,
    ]
    settings += [config.sampling_defaults, config.thinking_markers, layout, options.load_format == "dummy"]
    speculation = config.speculation if options.speculative_config else None
    # Under the other acceptance rules, the text depends on the drafter.
    if speculation and (speculation.uses_ratio_rule or speculation.synthetic_rates):
        settings += [speculation, config.commits.drafter]
    digest = hashlib.sha256(repr(settings).encode()).hexdigest()
    sizes = {"tp": options.tensor_parallel_size, "pp": options.pipeline_parallel_size, "dp": options.data_parallel_size}
    spread = [f"{name}{size}" for name, size in sizes.items() if size > 1] + ["ep"] * options.enable_expert_parallel
    return "-".join(["outrider", version(), *(spread if options.fingerprint_mode == "full" else []), digest[:8]])


def echo_request_id(application: ASGIApp) -> ASGIApp:
    """Makes one up if none came. Serve's proxy does the same, where there is one."""

    async def echoing(scope: Scope, receive: Receive, send: Send) -> None:
        if not (request_id := Headers(scope=scope).get(ID_HEADER)):
            MutableHeaders(scope=scope)[ID_HEADER] = request_id = str(uuid.uuid4())

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode("latin-1"))]
            return send(message)

        await application(scope, receive, send_with_id)

    return echoing


class Trace:
    """Follows one HTTP request's choices. It never holds their text."""

    def __init__(self, request_id: str, reply_id: str, requests: Sequence[Request]) -> None:
        self._ids = {"request_id": request_id[:LONGEST_LOGGED_ID], "id": reply_id}
        self._requests, self._began_s = requests, time.monotonic()
        self._origins: dict[Origin, None] = {}
        self._reasons: list[str | None] = [None] * len(requests)
        self._num_tokens, self._drafts = [0] * len(requests), DraftCounts()

    def note(self, index: int, output: Output) -> None:
        self._num_tokens[index] += len(output.token_ids)
        if output.draft_counts.steps:
            self._drafts += output.draft_counts
        self._reasons[index] = output.finish_reason
        if output.origin:
            self._origins[output.origin] = None

    def log(self, unfinished_reason: str) -> None:
        drafts = self._drafts
        fields = {
            **self._ids,
            "replica": _one_or_all([origin.replica for origin in self._origins]),
            "dp_rank": _one_or_all([origin.dp_rank for origin in self._origins]),
            "seed": _one_or_all([each.sampling.seed for each in self._requests if not each.follows]),
            "prompt_tokens": sum(len(each.prompt_ids) for each in self._requests if not each.follows),
            "output_tokens": sum(self._num_tokens),
            "acceptance_length": round(1 + drafts.accepted / drafts.steps, 2) if drafts.steps else None,
            "finish_reason": _one_or_all(sorted({reason or unfinished_reason for reason in self._reasons})),
            "seconds": round(time.monotonic() - self._began_s, 3),
        }
        log_event(logger, "Request ended", fields)
        self._count_choices()

    def _count_choices(self) -> None:
        by_prompt: defaultdict[str, list[int]] = defaultdict(list)
        for request, reason, num_tokens in zip(self._requests, self._reasons, self._num_tokens, strict=True):
            if reason in ("stop", "length"):
                by_prompt[request.follows or request.request_id].append(num_tokens)
        for lengths in by_prompt.values():
            count_choices(lengths)


def _one_or_all(values: Sequence[object]) -> object:
    return values[0] if len(values) == 1 else values or None
