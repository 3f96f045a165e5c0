"""The messages that roles send each other. A message is immutable once sent."""

from msgspec import Struct

from .requests.types import LogitsProcessing, LogprobsRequest, Output, PositionLogprobs, Request, Sampling

# An entry's `start` for a decoding request. The scheduler runs ahead, so only the device knows the real position.
DECODING = -1


class NewRequest(Struct, array_like=True, frozen=True):
    """A request that enters the running batch, for the first time or after a preemption."""

    request_index: int
    request_id: str
    token_ids: list[int]
    num_cached: int
    max_len: int
    sampling: Sampling
    max_drafts: int
    num_prompt_tokens: int
    processing: LogitsProcessing = LogitsProcessing()
    logprobs: LogprobsRequest = LogprobsRequest()
    wants_prompt_logprobs: bool = False
    is_captured: bool = False
    cache_salt: str = ""
    wants_lease: bool = False
    is_received: bool = False  # the cached tokens came by KV transfer
    prediction: list[int] = []
    restored_state: list[int] = []  # the blocks that hold its recurrent state before its first row
    trains_head: bool = False


class PlanEntry(Struct, array_like=True, frozen=True):
    """One request's part in a step: a prefill chunk, or its last token and its drafts."""

    request_index: int
    start: int
    num_tokens: int
    max_drafts: int
    samples: bool  # false for a prefill chunk that does not end the prompt
    new_blocks: list[list[int]]  # to append to each block table; empty if there are none
    is_constrained: bool = False  # it samples under a grammar
    next_drafts: int = 0  # drafts that the head makes after this step, for the next one
    neural_drafts: int = 0  # how many of `max_drafts` the draft model or head fills, unless a lookup is better
    saved_state: list[int] = []  # the blocks that get its recurrent state after this chunk


class BatchSizes(Struct, array_like=True, frozen=True):
    """The sizes of one DP group's batch, from which the step's header is made."""

    rows: int
    max_query_len: int
    head_passes: int
    drafting_rows: int
    num_requests: int
    decode_rows: int  # of `rows`
    prefill_cost: float = 0.0  # in the units of `PrefillCost`


class StepHeader(Struct, array_like=True, frozen=True):
    """The part of a plan that decides a rank's collectives. All ranks of an EP group get the same one."""

    step: int
    use_graph: bool
    head_passes: int = 0  # as many as the head needs for the largest `next_drafts` of any entry
    # The rest is only for DP+EP.
    rows: int = 0  # the rows that each DP group dispatches, with padding
    drafting_rows: int = 0  # the same for the requests of a draft pass
    busiest: BatchSizes | None = None  # of the DP group with the most requests, which sets the step's cost
    max_query_len: int = 0
    has_prefill: bool = False
    head_version: int = 0  # under `online_training`, in any layout: the head that drafts from this step on
    expert_version: int = 0  # under EPLB: the expert map from this step on


class Message(Struct, array_like=True, frozen=True, tag=True):
    epoch: int


class Submit(Message, frozen=True):
    """Client to scheduler to verifier."""

    request: Request
    reply_to: str
    has_heartbeat: bool = False  # if so, the request is aborted when the heartbeats stop


class Heartbeat(Message, frozen=True):
    """Client to scheduler to verifier: every request that the client awaits from this DP group."""

    request_ids: list[str]
    reply_to: str


class HeartbeatReply(Message, frozen=True):
    """Verifier to client."""

    dp_rank: int
    unknown_ids: list[str]


class Abort(Message, frozen=True):
    """Client to scheduler to verifier. The verifier sends it for a request that has lost its client."""

    request_id: str


class Reject(Message, frozen=True):
    """Scheduler to verifier: the request ends with this error, and never ran."""

    request_id: str
    reason: str


class GrammarReady(Message, frozen=True):
    """Verifier to scheduler: the request's grammar is ready, so it may join the queue."""

    request_id: str


class BatchReady(Message, frozen=True):
    """Scheduler to coordinator: the DP group's progress, and the sizes of its next batch if it has one."""

    dp_rank: int
    steps_committed: int
    sizes: BatchSizes | None


class StepStart(Message, frozen=True):
    """Coordinator to every scheduler. A DP group with no batch in the step runs a dummy batch."""

    header: StepHeader
    has_batch: bool
    max_prefill_cost: float | None = None  # for the group's next batches; None while no group is decoding


class DrafterLost(Message, frozen=True):
    """To a DP group's other roles: its draft actor is gone for the rest of this epoch."""


class DepthLimit(Message, frozen=True):
    """To a scheduler: the operator's limit on a request's drafts, from now on."""

    depth: int


class UseHead(Message, frozen=True):
    """To the role that makes a lockstep group's headers: all its ranks have staged this trained head."""

    version: int


class UseExperts(Message, frozen=True):
    """The same for an expert map."""

    version: int


class DepthByRequest(Struct, array_like=True, frozen=True):
    usual: int = 0
    by_request: dict[str, int] = {}  # requests whose depth is not the default

    def of(self, request_id: str) -> int:
        return self.by_request.get(request_id, self.usual)


class DraftLengths(Message, frozen=True):
    """Draft to scheduler: the depths that the adaptive policy recommends. The scheduler decides."""

    neural: DepthByRequest  # for the draft model or head
    lookup: DepthByRequest
    cuts: bool = False  # steps should wait for the policy to cut the head's blocks, so `neural` is only a limit
    wants_confidences: bool = False


class PassTimes(Struct, array_like=True, frozen=True):
    """A model's forward pass times, measured at start-up."""

    rows: list[int]  # ascending
    times_s: list[float]
    context_s: float  # extra time for each token of context


class Timings(Message, frozen=True):
    """Target to draft, before an epoch's first result."""

    target: PassTimes
    head: PassTimes | None


class StepPlan(Message, frozen=True):
    """Scheduler to the other roles of its DP group."""

    header: StepHeader
    new_requests: list[NewRequest]
    entries: list[PlanEntry]
    max_drafts: int = 0  # the largest of any entry
    has_masks: bool = False  # sampling waits for `GrammarMasks`
    awaits_drafts: bool = False  # the forward pass waits for `Drafts`
    max_depth: int = 0  # the scheduler's limit on any request's drafts in this step
    wants_confidences: bool = False
    overlap: int = 0  # under PP: how many of the steps just before it need not have ended when it begins

    @property
    def reports_confidences(self) -> bool:
        return self.wants_confidences and any(entry.next_drafts for entry in self.entries)


class Drafts(Message, frozen=True):
    """One list for each entry of the plan. The draft role sends it to its group's first rank, which passes it on.

    ON_DEVICE stands for a head's draft. Tokens before it take the place of that many of the head's first drafts.
    """

    step: int
    token_ids: list[list[int]]
    predicted_indices: list[int] = []  # requests whose drafts come from a prediction


class GrammarMasks(Message, frozen=True):
    """Verifier to target: by request index, the grammar bitmask to use for each of the request's rows."""

    step: int
    path: str  # of the shared memory that holds the bitmasks
    num_masks: int
    mask_indices: dict[int, list[int]]


class StepResult(Message, frozen=True):
    """Target to verifier and draft: each entry's new tokens. A negative last token means that sampling failed."""

    step: int
    sampled_ids: list[list[int]]
    num_drafts: list[int]
    logprobs: dict[int, list[PositionLogprobs]] = {}  # by request index
    prompt_logprobs: dict[int, list[PositionLogprobs]] = {}
    is_out_of_step: bool = False  # the ranks' collectives were out of step, so the tokens are garbage
    time_s: float | None = None  # on the rank's clock, unless a trainer has slowed the step
    predicted_indices: list[int] = []


class RequestProgress(Message, frozen=True):
    """The last pipeline stage to the earlier ones, after each step: where the requests that sampled now stand."""

    step: int
    request_indices: list[int]
    rows: list[list[int]]  # the last token, its position, the final position, the number of a head's drafts, and those


class ForcedTokens(Message, frozen=True):
    """Verifier to draft, after each step with grammar masks: by request index, the tokens that must come next."""

    step: int
    token_ids: dict[int, list[int]]


class Confidences(Message, frozen=True):
    """Target to draft, after a step's result: the blocks that the head then drafted."""

    request_indices: list[int]
    token_ids: list[list[int]]
    values: list[list[float]]  # for each place in a block: the head's own log-odds, or else the draft's gap


class Commit(Message, frozen=True):
    """Verifier to scheduler: each entry's tokens that the stop rules kept, and the requests that finished."""

    step: int
    sampled_ids: list[list[int]]
    finished_indices: list[int]


class Outputs(Message, frozen=True):
    """Verifier to client."""

    outputs: list[Output]


RequestMessage = Submit | Heartbeat | HeartbeatReply | Abort | Reject | GrammarReady | Outputs
StepMessage = (
    BatchReady
    | StepStart
    | DrafterLost
    | DepthLimit
    | UseHead
    | UseExperts
    | DraftLengths
    | Timings
    | StepPlan
    | Drafts
    | GrammarMasks
    | StepResult
    | RequestProgress
    | ForcedTokens
    | Confidences
    | Commit
)
