"""A request and its outputs, as the roles' messages carry them."""

import math
import operator

from msgspec import Struct
from msgspec.structs import astuple

from ...kernels.sampling.thinking import NOT_THINKING


class Sampling(Struct, array_like=True, frozen=True):
    """The fields are in the order of the sampling kernel's `Filters`."""

    seed: int
    temperature: float = 0.0
    log_min_p: float = -math.inf
    top_k: int = 0
    top_p: float = 1.0


class LogitsProcessing(Struct, array_like=True, frozen=True):
    """The logits processors, which apply before the temperature."""

    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    biases: dict[int, float] = {}  # -inf bans a token
    allowed_ids: list[int] | None = None
    min_tokens: int = 0
    early_stop_ids: list[int] = []  # masked until `min_tokens`
    bad_words: list[list[int]] = []  # of two tokens or more
    thinking_budget: int = -1
    prompt_thinking_tokens: int = NOT_THINKING  # thinking tokens so far, if the prompt ends inside a thinking block


class LogprobsRequest(Struct, array_like=True, frozen=True):
    """Which logprobs to report. A negative count asks for none, and 0 for the sampled token's only."""

    num_top: int = -1
    token_ids: list[int] = []  # reported instead of the top logprobs
    num_prompt_top: int = -1


class PositionLogprobs(Struct, array_like=True, frozen=True):
    """The logprobs, or logits, at one position."""

    value: float  # of the sampled token, or the prompt's
    rank: int
    token_ids: list[int]
    values: list[float]


class Grammar(Struct, array_like=True, frozen=True):
    source: str  # in llguidance's format
    may_think_first: bool = False
    is_costly: bool = False  # slow to compile


class StopRules(Struct, array_like=True, frozen=True):
    strings: list[str] = []
    token_ids: list[int] = []
    ignore_eos: bool = False
    include_in_text: bool = False
    thinking_markers: tuple[str, str] | None = None  # if set, stop strings do not fire in the thinking


class KVSource(Struct, array_like=True, frozen=True):
    """A lease on a prompt's KV cache, and the side channel of the DP group that holds it."""

    engine_id: str
    host: str
    port: int
    lease_id: str = ""
    # These two are only shown to clients. The decode engine gets them from the prefill engine.
    blocks: list[int] = []
    tp_size: int = 1

    @property
    def peer(self) -> str:
        return f"{f'[{self.host}]' if ':' in self.host else self.host}:{self.port} {self.engine_id}"


class Capture(Struct, array_like=True, frozen=True):
    """The request's hidden states are to be saved."""

    loss_spans: list[tuple[int, int]] = []  # the positions to learn from; the output's are added when it ends
    key: str = ""  # lets an offline run skip finished prompts


class Request(Struct, array_like=True, frozen=True):
    request_id: str
    prompt_ids: list[int]
    max_len: int  # prompt and output together
    sampling: Sampling
    stops: StopRules = StopRules()
    processing: LogitsProcessing = LogitsProcessing()
    logprobs: LogprobsRequest = LogprobsRequest()
    grammar: Grammar | None = None
    max_drafts: int = 0
    skip_special_tokens: bool = True
    cache_salt: str = ""
    arrival_time_s: float = 0.0
    resume_output_ids: list[int] = []  # output that the client already has; generation goes on after it
    wants_lease: bool = False  # prefill only: the prompt's KV cache is kept for a decode engine
    source: KVSource | None = None
    follows: str = ""  # the first choice of the same prompt, whose prefill or KV transfer this one waits for
    capture: Capture | None = None
    prediction: list[int] = []
    priority: int = 0  # the lowest goes first
    trains_head: bool = False  # `online_training` may learn from it


class DraftCounts(Struct, array_like=True, frozen=True):
    steps: int = 0  # steps that had drafts
    tokens: int = 0
    accepted: int = 0
    # How many of the drafted and accepted tokens came from the request's `prediction`.
    predicted: int = 0
    predicted_accepted: int = 0

    def __add__(self, other: "DraftCounts") -> "DraftCounts":
        return DraftCounts(*map(operator.add, astuple(self), astuple(other)))


class Origin(Struct, array_like=True, frozen=True):
    replica: str
    dp_rank: int


class Output(Struct, array_like=True, frozen=True):
    """A request's new output from one step."""

    request_id: str
    token_ids: list[int]
    text: str
    finish_reason: str | None = None  # "stop", "length" or "error"
    stop_reason: int | str | None = None  # the stop string or token; for an error, its message
    num_cached_tokens: int = 0
    logprobs: list[PositionLogprobs] = []  # for each token, if asked
    prompt_logprobs: list[PositionLogprobs] = []  # in the first output: for each prompt token but the first
    source: KVSource | None = None  # in the last output of a prefill-only request
    draft_counts: DraftCounts = DraftCounts()
    origin: Origin | None = None  # the ingress sets it on the first output from each engine
    offset: int = 0  # output tokens before these; a gap reveals a lost message
