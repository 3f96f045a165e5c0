"""A target rank: runs each plan's forward pass, samples, accepts drafts, and runs the draft head.

Under PP only the last stage goes beyond the forward pass. Its TP rank 0 reports the accepted tokens. The plan alone
decides which collectives a rank enters. Whatever depends on timing is decided by one rank, and changes only the data.
"""

from collections import deque
from functools import partial
from typing import NamedTuple

import torch

from ...kernels.device_trace import DeviceTrace
from ...kernels.sampling.limits import ON_DEVICE, WITHHELD
from ...kernels.trace import Phase
from ...models.parallel.state import ParallelState
from ..capture.messages import RecordEnd
from ..capture.recorder import Recorder, Snapshot
from ..config.engine_config import EngineConfig
from ..config.parallel import DRAFT, SCHEDULER, VERIFIER
from ..messages import DrafterLost, Drafts, GrammarMasks, Message, RequestProgress, StepPlan, StepResult, Timings
from ..role import Epoch, MemoryFootprint, Role, RoleContext
from ..startup.rdma import check_rdma
from ..supervision.board import AWAITED, Awaited
from ..supervision.faults import FaultInjector
from ..training.feed.tap import Tap, TappedStep
from ..training.versions import HeadVersions
from ..transfer.worker import TransferWorker
from ..verification.mask_memory import MaskMemory
from .batch.plan_inputs import PlanInputs
from .collectives.communicator import create_rendezvous_store
from .collectives.process_groups import ProcessGroups
from .expert_mover import ExpertMover
from .loader import load_model
from .model_runner import ForwardPass, StagedPass
from .progress_feed import PendingProgress, apply_progress
from .proposers.confidences import PendingConfidences
from .sampling.pending import HostCopy, PendingPass
from .wait_budget import SilenceTimer, WaitBudget


class _BegunStep(NamedTuple):
    plan: StepPlan
    forward_pass: ForwardPass
    snapshot: Snapshot | None
    tapped: TappedStep | None


class _LaunchedStep(NamedTuple):
    step: int
    pending: PendingPass
    snapshot: Snapshot | None
    tapped: TappedStep | None


_Launched = _LaunchedStep | PendingConfidences | PendingProgress


class _HeadDrafts(NamedTuple):
    """A step's drafts, while those that a head made are being copied from the device."""

    plan: StepPlan
    planned: list[list[int]]  # with ON_DEVICE for the head's
    copy: HostCopy


class TargetRank(Role):
    def __init__(self, config: EngineConfig, context: RoleContext) -> None:
        super().__init__(config, context)
        self.faults = FaultInjector(self.board)
        self._parallel = ParallelState(
            config.layout.shard(self.actor_id), self.board.count_layer, config.options.batch_invariant
        )
        self._trace = self._parallel.trace = DeviceTrace(self.board.trace, torch.device(config.device))
        self._group_ranks, self._samples = config.layout.ranks_of(self.actor_id.dp_rank), not self.actor_id.later_stages
        self._is_first, self._reports = (
            self.actor_id == self._group_ranks[0],
            self._samples and self._parallel.is_leader,
        )
        self._groups: ProcessGroups | None = None
        self._transfer: TransferWorker | None = None
        self.recorder: Recorder | None = None
        self.tap: Tap | None = None
        if config.layout.is_dp_ep:
            self.idle_tick_s = 0.02

    def load(self) -> MemoryFootprint:
        config = self.config
        # Before the weights, so that a bad directory is reported at once.
        if config.capture and self._reports:
            self.recorder = Recorder(config)
        loaded = load_model(
            config, config.target, self._parallel, query_len=config.num_speculative_tokens + 1, is_target=True
        )
        self._runner, self._times = loaded.runner, loaded.times
        if config.training and (proposer := self._runner.proposer):
            self.heads = HeadVersions(proposer.stage_head, proposer.install_head)
            self.tap = Tap(config) if self._reports else None
        self.experts = ExpertMover(self._parallel.balanced_layers, config.device)
        self._trace.enter(0, Phase.ENDED)  # compiles the trace kernel
        return loaded.footprint

    def create_rendezvous_store(self, host: str) -> int:
        self._rendezvous_store, port = create_rendezvous_store(host)
        return port

    def connect(self, epoch: Epoch) -> int:
        if not self.config.layout.has_collectives:
            return 0
        self._groups = ProcessGroups(self.config, self.actor_id, epoch)
        # Only now, so that `interrupt` can end its waits.
        backends, size_bytes = self._groups.open_backends()
        self._parallel.connect(backends)
        return size_bytes

    def start(self, epoch: Epoch) -> None:
        super().start(epoch)
        # A step is queued, then has its forward pass launched, then its sampling, and is then reported.
        self._plans: deque[StepPlan] = deque()
        self._staged: StagedPass | None = None  # of the next plan, while it lacks progress
        self._begun: _BegunStep | None = None
        self._launched: deque[_Launched] = deque()
        self._num_forwards = self._num_samplings = 0  # launched
        self._num_shared = 0  # the steps whose `RequestProgress` it has sent or got
        # By step.
        self._proposed: dict[int, Drafts] = {}  # from the draft role, for a step that is yet to run
        self._drafts: dict[int, list[list[int]]] = {}  # those that the step did verify
        self._predicted_indices: dict[int, list[int]] = {}
        self._masks: dict[int, GrammarMasks] = {}
        self._head_drafts: deque[_HeadDrafts] = deque()
        self._mask_memory: MaskMemory | None = None
        self._inputs = PlanInputs(self.config)
        self._has_draft_role = self.config.num_speculative_tokens > 0
        is_dp_ep = self.config.layout.is_dp_ep
        self._wait_budgets: dict[Awaited, WaitBudget | SilenceTimer] = {
            Awaited.DRAFTS: WaitBudget(self.clock, adapts=True) if is_dp_ep else SilenceTimer(self.clock),
            Awaited.MASKS: WaitBudget(self.clock, adapts=False),
        }
        self._parallel.shard = self.config.layout.shard(self.actor_id)
        self.experts.adopt(epoch.expert_map)
        if not self._groups:
            self.connect(epoch)
        if self.config.device == "cuda" and self._parallel.is_leader:
            check_rdma(self.config, spans_hosts=epoch.rendezvous_address is not None)
        self._trace.reset(epoch.number)
        self._runner.allocate(epoch.num_blocks)
        self._trace.reset(epoch.number)
        if self.config.training and self._samples:
            self.heads.use(epoch.head_version)
        if self.tap:
            self.tap.begin_epoch()
        if self.config.options.kv_transfer_config:
            self._transfer = TransferWorker(self, self._runner.pools())

    @property
    def num_launched(self) -> int:
        return self._num_forwards

    def interrupt(self) -> None:
        if groups := self._groups:
            groups.abort()

    def stop(self) -> None:
        if groups := self._groups:
            groups.abort()
            self._runner.drop_graphs()
            self._parallel.disconnect()
            groups.close()
            self._groups = None
        if self._transfer:
            self._transfer.close()
            self._transfer = None
        if self.recorder:
            self.recorder.end_epoch()

    def receive(self, message: Message) -> None:
        if isinstance(message, StepPlan):
            self._plans.append(message)
        elif isinstance(message, Drafts):
            self._wait_budgets[Awaited.DRAFTS].note_answer(message.step)
            if message.step >= self._num_forwards:
                self._proposed[message.step] = message
        elif isinstance(message, GrammarMasks):
            self._wait_budgets[Awaited.MASKS].note_answer(message.step)
            if message.step >= self._num_samplings:
                self._masks[message.step] = message
        elif isinstance(message, RequestProgress):
            apply_progress(self._runner.request_state, message)
            self._num_shared = message.step + 1
        elif isinstance(message, DrafterLost):
            self._has_draft_role = False
        elif isinstance(message, RecordEnd) and self.recorder:
            self.recorder.end(message)
        elif self._transfer:
            self._transfer.receive(message)

    def tick(self) -> bool:
        if self._can_forward():
            # Launching an eager pass takes long, and finished tokens should not wait for it.
            self._report()
            self._launch_forward(self._plans.popleft())
        elif self._can_stage_early():
            self._staged = self._stage(self._plans[0], self._inputs.own_drafts(self._plans[0]))
        if self._begun and self._can_sample(self._begun.plan):
            self._launch_sampling(*self._begun)
            self._begun = None
        self._report()
        if self._transfer:
            self._transfer.tick(self._num_samplings)
        if self.recorder and (status := self.recorder.status(self.epoch)):
            self.send(self.group_peer(SCHEDULER), status)
        return bool(self._launched or self._head_drafts) or self._can_forward()

    def _can_forward(self) -> bool:
        if self._begun or not self._plans:
            return False
        plan = self._plans[0]
        if self._lacks_progress(plan):
            return False
        if not plan.awaits_drafts or plan.header.step in self._proposed:
            return True
        return self._is_first and (not self._has_draft_role or self._gives_up(Awaited.DRAFTS, plan))

    def _can_stage_early(self) -> bool:
        """An earlier stage uploads a plan's tables while it awaits the tokens, so that it then only has to launch."""
        if self._samples or self._staged or not self._plans:
            return False
        # The awaited progress could be that of a new request's predecessor at its index.
        return not (self._plans[0].new_requests or self._plans[0].awaits_drafts)

    def _lacks_progress(self, plan: StepPlan) -> bool:
        """Its sender waits too. If it blocked on a device that awaits the first stage, that would await it for ever."""
        is_party = self.config.layout.pp_size > 1 and (self._reports or not self._samples)
        if (is_lacking := is_party and self._num_shared < plan.header.step - plan.overlap) and not self._samples:
            self.board.words[AWAITED] = Awaited.PROGRESS
        return is_lacking

    def _can_sample(self, plan: StepPlan) -> bool:
        needs_masks = plan.has_masks and self._reports and plan.header.step not in self._masks
        return not needs_masks or self._gives_up(Awaited.MASKS, plan)

    def _gives_up(self, awaited: Awaited, plan: StepPlan) -> bool:
        # Until the device's results are sent, the other role cannot answer, so it is not late.
        if self._launched or self._head_drafts:
            return False
        self.board.words[AWAITED] = awaited
        # No step commits without the verifier, so skipping its masks helps only other DP groups.
        can_gain = awaited == Awaited.DRAFTS or self.config.layout.is_dp_ep
        return can_gain and self._wait_budgets[awaited].is_spent(plan.header.step)

    def _report(self) -> None:
        while self._head_drafts and self._head_drafts[0].copy.is_ready():
            plan, drafts, copy = self._head_drafts.popleft()
            on_device = copy.read()[[entry.request_index for entry in plan.entries]].tolist()
            made = []
            for planned, (count, *tokens) in zip(drafts, on_device, strict=True):
                made.append(tokens[: min(count, len(planned))] if ON_DEVICE in planned else planned)
            self._record_drafts(plan, made)
        while self._launched and self._is_ready(self._launched[0]):
            if isinstance(launched := self._launched.popleft(), _LaunchedStep):
                self._send_result(*launched)
            elif isinstance(launched, PendingProgress):
                self._share(launched.read())
            else:
                self.send(self.group_peer(DRAFT), launched.read())

    def _share(self, progress: RequestProgress) -> None:
        self._num_shared = progress.step + 1
        for actor_id in self._group_ranks[: -self.config.layout.tp_size]:
            self.send(actor_id, progress)

    def _is_ready(self, launched: _Launched) -> bool:
        if isinstance(launched, _LaunchedStep):
            return launched.step in self._drafts and launched.pending.is_ready()
        return launched.is_ready()

    def _send_result(
        self, step: int, pending: PendingPass, snapshot: Snapshot | None, tapped: TappedStep | None
    ) -> None:
        sampled_ids, num_drafts = pending.sampled_ids(), list(map(len, self._drafts.pop(step)))
        # The draft role first, and without logprobs, since the next step waits for it.
        if self._has_draft_role:
            time_s = None if self.tap and self.tap.was_disturbed() else self.clock()
            self.send(self.group_peer(DRAFT), StepResult(self.epoch, step, sampled_ids, num_drafts, time_s=time_s))
        result = StepResult(
            epoch=self.epoch,
            step=step,
            sampled_ids=sampled_ids,
            num_drafts=num_drafts,
            logprobs=pending.logprobs(sampled_ids),
            prompt_logprobs=pending.prompt_logprobs(),
            is_out_of_step=self._trace.saw_mismatch,
            predicted_indices=self._predicted_indices.pop(step, []),
        )
        self.send(self.group_peer(VERIFIER), result)
        if self.recorder and snapshot:
            self.recorder.keep(snapshot, sampled_ids)
        if self.tap and tapped:
            self.tap.keep(tapped, sampled_ids)

    def _record_drafts(self, plan: StepPlan, drafts: list[list[int]]) -> None:
        self._drafts[plan.header.step] = drafts
        if plan.max_drafts and plan.has_masks:
            self.send(self.group_peer(VERIFIER), Drafts(self.epoch, plan.header.step, drafts))

    def _take_drafts(self, plan: StepPlan) -> list[list[int]]:
        """The group's first rank decides whether the drafts came in time, and tells the other ranks."""
        proposed = self._proposed.pop(step := plan.header.step, None)
        drafts = proposed.token_ids if proposed else self._inputs.own_drafts(plan)
        if proposed and plan.has_masks and self.config.head:
            drafts = self._runner.request_state.overwrite_first_drafts(plan.entries, drafts)
        for actor_id in self._group_ranks[1:] if self._is_first and plan.awaits_drafts else ():
            self.send(actor_id, proposed or Drafts(self.epoch, step, drafts))
        if not self._reports:
            return drafts
        if proposed:
            self._predicted_indices[step] = proposed.predicted_indices
        if plan.max_drafts and self.config.head:
            # The pass reads a head's drafts on the device. The host needs them only for masks and counts.
            self._head_drafts.append(_HeadDrafts(plan, drafts, HostCopy(self._runner.request_state.progress.drafts)))
            self._report()
        else:
            self._record_drafts(plan, drafts)
        return drafts

    def _stage(self, plan: StepPlan, drafts: list[list[int]]) -> StagedPass:
        self._runner.apply(plan.new_requests, plan.entries)
        return self._runner.stage(self._inputs.make(plan, drafts), plan.header)

    def _launch_forward(self, plan: StepPlan) -> None:
        if not self._num_forwards and self._times and self._has_draft_role:
            self.send(self.group_peer(DRAFT), Timings(self.epoch, *self._times))
        self._num_forwards = plan.header.step + 1
        drafts = self._take_drafts(plan)
        self._inputs.add_requests(plan)
        self._enter(plan, Phase.FORWARD)
        if self.config.training and self._samples and plan.header.head_version != self.heads.version:
            self.faults.fire_in_swap()
            self.heads.use(plan.header.head_version)
        if plan.header.expert_version != self.experts.version:
            self.faults.fire_in_swap()
            self.experts.use(plan.header.expert_version)
        forward_pass = self._runner.forward(self._staged or self._stage(plan, drafts))
        self._runner.save_states(plan.entries)
        self._staged, inputs, snapshot = None, forward_pass.inputs, None
        if self.recorder:
            snapshot = self.recorder.take(self._inputs.requests(plan), inputs, *self._runner.hidden_states_to_save())
        tapped = self.tap.take(plan, inputs, *self._runner.states_for_training()) if self.tap else None
        self._begun = _BegunStep(plan, forward_pass, snapshot, tapped)

    def _launch_sampling(
        self, plan: StepPlan, forward_pass: ForwardPass, snapshot: Snapshot | None, tapped: TappedStep | None
    ) -> None:
        header = plan.header
        self._num_samplings = header.step + 1
        if not self._samples:
            return self._enter(plan, Phase.ENDED)
        self._enter(plan, Phase.VERIFY)
        pending = self._runner.sample(forward_pass, self._mask_indices(plan, forward_pass))
        if self._parallel.is_leader:
            self._launched.append(_LaunchedStep(header.step, pending, snapshot, tapped))
            # On a CPU the tokens are ready now, and should not wait for the head.
            self._report()
        if self.config.head:
            self._enter(plan, Phase.FOLLOW)
            # Before the first trained head there is no KV worth writing, since a swap clears it.
            if header.head_version or not self.config.training:
                self._runner.extend(forward_pass)
            passes = self._runner.draft_passes(forward_pass.inputs, header.head_passes, header.drafting_rows)
            for number, run_pass in enumerate(passes, 1):
                if not self.faults.skips(header.step, number, partial(self._inputs.prompts, plan)):
                    self._enter(plan, Phase.DRAFT, number)
                    run_pass()
            confidences = self._runner.confidences
            if confidences is not None and self._has_draft_role and plan.reports_confidences:
                self._launched.append(PendingConfidences(plan, self._runner.request_state.progress.drafts, confidences))
        if self._reports and self.config.layout.pp_size > 1:
            self._launched.append(PendingProgress(plan, self._runner.request_state))
        self._enter(plan, Phase.ENDED)

    def _enter(self, plan: StepPlan, phase: Phase, draft_pass: int = 0) -> None:
        self.board.words[AWAITED] = Awaited.NOTHING
        self._trace.enter(plan.header.step, phase)
        if self.tap:
            self.tap.note_pass(phase != Phase.ENDED)
        self.faults.fire(plan.header.step, phase, draft_pass, partial(self._inputs.prompts, plan))

    def _mask_indices(self, plan: StepPlan, forward_pass: ForwardPass) -> dict[int, list[int]]:
        masks = self._masks.pop(plan.header.step, None)
        if masks is None:
            pairs = zip(plan.entries, forward_pass.inputs, strict=True)
            return {
                entry.request_index: [WITHHELD] * request_input.num_logits
                for entry, request_input in pairs
                if entry.is_constrained
            }
        if masks.num_masks:
            self._mask_memory = self._mask_memory or MaskMemory(self.config, masks.path)
            self._runner.set_masks(self._mask_memory.bitmasks[: masks.num_masks])
        return masks.mask_indices
