"""Everything that roles say to each other. A message is never changed once it is sent."""

import math

from msgspec import Struct

# An entry's `start` when the request is decoding: only the device knows how far it has come.
DECODING = -1


class Sampling(Struct, array_like=True, frozen=True):
    """In the order of the draw kernel's `SamplerState`."""

    seed: int
    temperature: float = 0.0
    log_min_p: float = -math.inf
    top_k: int = 0
    top_p: float = 1.0


class StopRules(Struct, array_like=True, frozen=True):
    strings: list[str] = []
    token_ids: list[int] = []
    ignore_eos: bool = False
    include_in_text: bool = False


class Request(Struct, array_like=True, frozen=True):
    request_id: str
    prompt_ids: list[int]
    max_len: int  # prompt and output together
    sampling: Sampling
    stops: StopRules = StopRules()
    max_drafts: int = 0
    skip_special_tokens: bool = True
    cache_salt: str = ""
    arrival_time_s: float = 0.0
    resume_output_ids: list[int] = []  # output that the client already has; generation goes on after it


class Join(Struct, array_like=True, frozen=True):
    """A request takes a slot, for the first time or after a preemption."""

    slot: int
    request_id: str
    token_ids: list[int]
    num_cached: int
    max_len: int
    sampling: Sampling
    speculates: bool


class Entry(Struct, array_like=True, frozen=True):
    """One request's part in a step: a chunk of its joined tokens, or its newest token and drafts."""

    slot: int
    start: int
    num_tokens: int
    max_drafts: int
    samples: bool  # false for a chunk that does not end the prompt
    new_blocks: list[int]


class Header(Struct, array_like=True, frozen=True):
    """The part of a plan that decides a rank's control flow."""

    step: int
    depth: int  # the most drafts of any entry; above 0, the target waits for `Drafts`
    use_graph: bool


class Output(Struct, array_like=True, frozen=True):
    """What a request gained in one step."""

    request_id: str
    token_ids: list[int]
    text: str
    finish_reason: str | None = None  # "stop", "length" or "error"
    stop_reason: int | str | None = None  # the stop string or token; for an error, its message
    num_cached_tokens: int = 0


class Message(Struct, array_like=True, frozen=True, tag=True):
    epoch: int


class Submit(Message, frozen=True):
    """Client to scheduler to verifier."""

    request: Request
    reply_to: str


class Abort(Message, frozen=True):
    """Client to scheduler to verifier."""

    request_id: str


class Plan(Message, frozen=True):
    """Scheduler to all other roles."""

    header: Header
    joins: list[Join]
    entries: list[Entry]


class Drafts(Message, frozen=True):
    """Draft to target: one list for each entry of the plan."""

    step: int
    token_ids: list[list[int]]


class Result(Message, frozen=True):
    """Target to verifier and draft: each entry's accepted run. A negative last token is a failed draw."""

    step: int
    runs: list[list[int]]
    num_drafts: list[int]


class Commit(Message, frozen=True):
    """Verifier to scheduler: what stands of each entry's run, and the slots whose requests ended."""

    step: int
    runs: list[list[int]]
    finished_slots: list[int]


class Outputs(Message, frozen=True):
    """Verifier to client."""

    outputs: list[Output]


AnyMessage = Submit | Abort | Plan | Drafts | Result | Commit | Outputs
