"""Everything that roles say to each other. A message is never changed once it is sent."""

import math
import operator

from msgspec import Struct
from msgspec.structs import astuple, replace

from ..kernels.thinking import NOT_THINKING

# An entry's `start` when the request is decoding: only the device knows how far it has come.
DECODING = -1


class Sampling(Struct, array_like=True, frozen=True):
    """In the order of the draw kernel's `Filters`."""

    seed: int
    temperature: float = 0.0
    log_min_p: float = -math.inf
    top_k: int = 0
    top_p: float = 1.0


class Processing(Struct, array_like=True, frozen=True):
    """What changes the logits before the temperature does."""

    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    biases: dict[int, float] = {}  # -inf bans a token
    allowed_ids: list[int] | None = None
    min_tokens: int = 0
    early_stop_ids: list[int] = []  # masked until `min_tokens`
    bad_words: list[list[int]] = []  # of two tokens or more
    thinking_budget: int = -1
    prompt_thought: int = NOT_THINKING  # thinking tokens at the prompt's end, if it leaves the thinking open


class Scoring(Struct, array_like=True, frozen=True):
    """Which logprobs to report. A negative count asks for none, and 0 for only the token's own."""

    num_top: int = -1
    token_ids: list[int] = []  # in place of the top list
    num_prompt_top: int = -1


class Scores(Struct, array_like=True, frozen=True):
    """The logprobs, or logits, at one position."""

    value: float  # of the token that stands there
    rank: int
    token_ids: list[int]
    values: list[float]


class Grammar(Struct, array_like=True, frozen=True):
    source: str  # in llguidance's format
    may_think_first: bool = False
    is_costly: bool = False  # to compile


class StopRules(Struct, array_like=True, frozen=True):
    strings: list[str] = []
    token_ids: list[int] = []
    ignore_eos: bool = False
    include_in_text: bool = False
    thinking_markers: tuple[str, str] | None = None  # with these, strings end only the answer


class Source(Struct, array_like=True, frozen=True):
    """A lease on a prompt's KV cache, and the side channel of the group that holds it."""

    engine_id: str
    host: str
    port: int
    lease_id: str = ""
    # Only shown to clients. A reader learns both from the holder.
    blocks: list[int] = []
    tensor_size: int = 1

    @property
    def peer(self) -> str:
        return f"{f'[{self.host}]' if ':' in self.host else self.host}:{self.port} {self.engine_id}"


class Capture(Struct, array_like=True, frozen=True):
    """The request's hidden states are to be saved."""

    loss_spans: list[tuple[int, int]] = []  # the positions to learn from; the output's are added when it ends
    key: str = ""  # by which an offline run knows what is done


class Request(Struct, array_like=True, frozen=True):
    request_id: str
    prompt_ids: list[int]
    max_len: int  # prompt and output together
    sampling: Sampling
    stops: StopRules = StopRules()
    processing: Processing = Processing()
    scoring: Scoring = Scoring()
    grammar: Grammar | None = None
    max_drafts: int = 0
    skip_special_tokens: bool = True
    cache_salt: str = ""
    arrival_time_s: float = 0.0
    resume_output_ids: list[int] = []  # output that the client already has; generation goes on after it
    wants_lease: bool = False  # when it ends, its prompt's KV cache is kept for another engine
    source: Source | None = None
    follows: str = ""  # a request with the same prompt, whose transfer this one waits for
    capture: Capture | None = None
    prediction: list[int] = []
    priority: int = 0  # the lowest goes first


class Join(Struct, array_like=True, frozen=True):
    """A request takes a slot, for the first time or after a preemption."""

    slot: int
    request_id: str
    token_ids: list[int]
    num_cached: int
    max_len: int
    sampling: Sampling
    max_drafts: int
    num_prompt_tokens: int
    processing: Processing = Processing()
    scoring: Scoring = Scoring()
    scores_prompt: bool = False
    is_captured: bool = False
    cache_salt: str = ""
    wants_lease: bool = False
    is_received: bool = False  # what is cached came from another engine
    prediction: list[int] = []


class Entry(Struct, array_like=True, frozen=True):
    """One request's part in a step: a chunk of its joined tokens, or its newest token and drafts."""

    slot: int
    start: int
    num_tokens: int
    max_drafts: int
    samples: bool  # false for a chunk that does not end the prompt
    new_blocks: list[int]
    is_constrained: bool = False  # it samples under a grammar
    next_drafts: int = 0  # how many a head makes after this step, for the next


class Sizes(Struct, array_like=True, frozen=True):
    """What one group's batch needs of the header."""

    rows: int
    fits_graph: bool
    head_passes: int
    drafting_rows: int
    num_requests: int


class Header(Struct, array_like=True, frozen=True):
    """The part of a plan that decides a rank's collectives. It is the same for all ranks that share experts."""

    step: int
    use_graph: bool
    head_passes: int = 0  # the most `next_drafts` of any entry
    # Where experts are spread: the rows that each rank pads to, or 0 if the ranks exchange counts instead.
    rows: int = 0
    drafting_rows: int = 0  # likewise for a draft pass, which is always padded
    busiest: Sizes | None = None  # of the group with the most requests, which the others must not hold up


class DraftCounts(Struct, array_like=True, frozen=True):
    steps: int = 0  # that had drafts
    tokens: int = 0
    accepted: int = 0
    # Of these two, the part that came from a prediction.
    predicted: int = 0
    predicted_accepted: int = 0

    def __add__(self, other: "DraftCounts") -> "DraftCounts":
        return DraftCounts(*map(operator.add, astuple(self), astuple(other)))


class Origin(Struct, array_like=True, frozen=True):
    replica: str
    group: int


class Output(Struct, array_like=True, frozen=True):
    """What a request gained in one step."""

    request_id: str
    token_ids: list[int]
    text: str
    finish_reason: str | None = None  # "stop", "length" or "error"
    stop_reason: int | str | None = None  # the stop string or token; for an error, its message
    num_cached_tokens: int = 0
    scores: list[Scores] = []  # for each token, if asked
    prompt_scores: list[Scores] = []  # in the first output: for each prompt token but the first
    source: Source | None = None  # in the last output of a request that wanted a lease
    drafts: DraftCounts = DraftCounts()
    origin: Origin | None = None  # an ingress adds it to the first output from each engine
    offset: int = 0  # the output tokens before these, by which a lost message shows


def merge_outputs(outputs: list[Output]) -> Output:
    return replace(
        outputs[-1],
        token_ids=[token for output in outputs for token in output.token_ids],
        text="".join(output.text for output in outputs),
        scores=[scores for output in outputs for scores in output.scores],
        prompt_scores=outputs[0].prompt_scores,
        drafts=sum((output.drafts for output in outputs if output.drafts.steps), DraftCounts()),
        offset=outputs[0].offset,
        origin=next((output.origin for output in reversed(outputs) if output.origin), None),
    )


class Message(Struct, array_like=True, frozen=True, tag=True):
    epoch: int


class Submit(Message, frozen=True):
    """Client to scheduler to verifier."""

    request: Request
    reply_to: str
    has_heartbeat: bool = False  # the request is aborted if its client falls silent


class Heartbeat(Message, frozen=True):
    """Client to scheduler to verifier: all the requests that the client awaits from this group."""

    request_ids: list[str]
    reply_to: str


class HeartbeatReply(Message, frozen=True):
    """Verifier to client."""

    group: int
    unknown_ids: list[str]


class Abort(Message, frozen=True):
    """Client to scheduler to verifier. The verifier sends it for a request that has lost its client."""

    request_id: str


class Reject(Message, frozen=True):
    """Scheduler to verifier: the request ends with this error, and never ran."""

    request_id: str
    reason: str


class Compiled(Message, frozen=True):
    """Verifier to scheduler: the request's grammar is ready, so it may join the queue."""

    request_id: str


class Offer(Message, frozen=True):
    """Scheduler to coordinator: how far the group has come, and its next batch if it has a new one."""

    group: int
    steps_committed: int
    sizes: Sizes | None


class Go(Message, frozen=True):
    """Coordinator to every scheduler. A group whose batch is not in the step runs it on padding."""

    header: Header
    has_batch: bool


class DraftsOff(Message, frozen=True):
    """To the other roles of a group: their draft actor is gone for the rest of this epoch."""


class Ceiling(Message, frozen=True):
    """To a scheduler: the most drafts that it may plan for a request, from now on."""

    depth: int


class Depths(Struct, array_like=True, frozen=True):
    usual: int = 0
    by_request: dict[str, int] = {}  # those that differ

    def of(self, request_id: str) -> int:
        return self.by_request.get(request_id, self.usual)


class Wishes(Message, frozen=True):
    """Draft to scheduler: the drafts that pay, from now on."""

    from_head: Depths
    from_role: Depths


class PassTimes(Struct, array_like=True, frozen=True):
    """What one pass of a model took at start-up."""

    rows: list[int]  # rising
    times_s: list[float]
    context_s: float  # more, for each cached token that it reads


class Timings(Message, frozen=True):
    """Target to draft, before an epoch's first result."""

    target: PassTimes
    head: PassTimes | None


class Plan(Message, frozen=True):
    """Scheduler to the other roles of its group."""

    header: Header
    joins: list[Join]
    entries: list[Entry]
    depth: int = 0  # the most drafts of any entry
    has_masks: bool = False  # between its two parts, the step waits for `Masks`
    awaits_drafts: bool = False  # before it begins, it waits for `Drafts`
    ceiling: int = 0  # the most drafts that the scheduler would have granted


class Drafts(Message, frozen=True):
    """One list for each entry of the plan: to the leading rank, which passes on those that it takes.

    ON_DEVICE stands for a head's draft.
    """

    step: int
    token_ids: list[list[int]]
    predicted_slots: list[int] = []  # whose drafts come from a prediction


class Masks(Message, frozen=True):
    """Verifier to target: for each constrained entry, by slot, the mask line of each of its rows."""

    step: int
    path: str  # of the shared memory that holds the lines
    num_lines: int
    lines: dict[int, list[int]]


class Result(Message, frozen=True):
    """Target to verifier and draft: each entry's accepted run. A negative last token is a failed draw."""

    step: int
    runs: list[list[int]]
    num_drafts: list[int]
    scores: dict[int, list[Scores]] = {}  # by slot
    prompt_scores: dict[int, list[Scores]] = {}
    is_flagged: bool = False  # an exchange paired with the wrong one, so the tokens mean nothing
    time_s: float = 0.0  # on the rank's clock
    predicted_slots: list[int] = []


class Commit(Message, frozen=True):
    """Verifier to scheduler: what stands of each entry's run, and the slots whose requests ended."""

    step: int
    runs: list[list[int]]
    finished_slots: list[int]


class Outputs(Message, frozen=True):
    """Verifier to client."""

    outputs: list[Output]


RequestMessage = Submit | Heartbeat | HeartbeatReply | Abort | Reject | Compiled | Outputs
StepMessage = Offer | Go | DraftsOff | Ceiling | Wishes | Timings | Plan | Drafts | Masks | Result | Commit
