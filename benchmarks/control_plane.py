"""CPU time for each step in the control processes, by the number of data-parallel groups.

The coordinator, and the first group's scheduler and verifier, each have a process and real channels. One more process
plays the ranks and all other groups. No model runs: each request accepts two of three drafts.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Event
from pathlib import Path

from outrider.actors.channel import Inbox, Outbox
from outrider.engine.config.engine_config import EngineConfig
from outrider.engine.config.options import parse_options
from outrider.engine.config.parallel import COORDINATOR, SCHEDULER, TARGET, VERIFIER, ActorId
from outrider.engine.messages import BatchReady, BatchSizes, Message, StepPlan, StepResult, StepStart, Submit
from outrider.engine.requests.types import Request, Sampling, StopRules
from outrider.engine.role import Epoch, RoleContext
from outrider.engine.startup.assembly import create_role
from outrider.engine.supervision.board import Activity, StatusBoard
from outrider.engine.supervision.watchdog import POLL_S, Watchdog

SHAPES = Path(__file__).parent / "shapes"
EPOCH, DEPTH, WARM_STEPS = 1, 3, 20
MEASURED = [ActorId(COORDINATOR), ActorId(SCHEDULER), ActorId(VERIFIER)]


def address(folder: Path, actor_id: ActorId | str) -> Path:
    return folder / (actor_id if isinstance(actor_id, str) else f"{actor_id.role}-{actor_id.dp_rank}")


def sender(folder: Path) -> Callable[[ActorId | str, Message], None]:
    outbox, addresses = Outbox(), {}

    def send(to: ActorId | str, message: Message) -> None:
        if to not in addresses:
            addresses[to] = f"ipc://{address(folder, to)}"
        outbox.send(addresses[to], message)

    return send


def host(config: EngineConfig, actor_id: ActorId, folder: Path, marks: tuple[Event, Event], times: Queue) -> None:
    """Reports the CPU time of all its threads, ZeroMQ's too, between the two marks."""
    inbox, role = (
        Inbox(address(folder, actor_id)),
        create_role(config, RoleContext(actor_id, sender(folder), StatusBoard())),
    )
    role.start(Epoch(EPOCH, 10**5))
    times.put(None)
    readings_s = []
    for mark in marks:
        while not mark.is_set():
            role.tick()
            for message in inbox.receive(role.idle_tick_s):
                role.deliver(message)
        readings_s.append(time.process_time())
    times.put((actor_id.role, readings_s[1] - readings_s[0]))


def play(config: EngineConfig, folder: Path, marks: tuple[Event, Event], num_steps: int) -> None:
    dp_size, num_requests, send = config.layout.dp_size, config.max_requests, sender(folder)
    rank, client = Inbox(address(folder, ActorId(TARGET))), Inbox(address(folder, "client"))
    others = {dp_rank: Inbox(address(folder, ActorId(SCHEDULER, dp_rank))) for dp_rank in range(1, dp_size)}
    for number in range(num_requests):
        request = Request(
            str(number), [1000 + number] * 32, 8000, Sampling(0), StopRules(ignore_eos=True), max_drafts=DEPTH
        )
        send(ActorId(SCHEDULER), Submit(EPOCH, request, "client"))
    sizes = BatchSizes(
        rows := num_requests * (DEPTH + 1), DEPTH + 1, DEPTH, num_requests, num_requests, decode_rows=rows
    )
    for step in range(WARM_STEPS + num_steps):
        if step == WARM_STEPS:
            marks[0].set()
        [plan] = rank.receive(60)
        assert isinstance(plan, StepPlan) and (step < WARM_STEPS or len(plan.entries) == num_requests)
        for dp_rank, inbox in others.items():
            assert [type(message) for message in inbox.receive(60)] == [StepStart]
            send(ActorId(COORDINATOR), BatchReady(EPOCH, dp_rank, step + 1, sizes))
        runs = [[1000 + step, 2000, 3000][: entry.samples * (1 + entry.max_drafts)] for entry in plan.entries]
        send(ActorId(VERIFIER), StepResult(EPOCH, step, runs, [entry.max_drafts for entry in plan.entries]))
        client.receive()
    marks[1].set()


def measure(config: EngineConfig, num_steps: int) -> dict[str, float]:
    context = multiprocessing.get_context("spawn")
    marks, times = (context.Event(), context.Event()), context.Queue()
    with tempfile.TemporaryDirectory() as name:
        processes = [
            context.Process(target=host, args=(config, actor_id, Path(name), marks, times), daemon=True)
            for actor_id in MEASURED
        ]
        for process in processes:
            process.start()
        for _ in processes:
            times.get(timeout=120)
        play(config, Path(name), marks, num_steps)
        return {role: 1000 * time_s / num_steps for role, time_s in (times.get(timeout=60) for _ in processes)}


def watchdog_poll_ms(config: EngineConfig) -> float:
    boards = {actor_id: StatusBoard() for actor_id in config.layout.actor_ids(False)}
    for board in boards.values():
        board.show(Activity.RUNNING)
    watchdog, start_s = Watchdog(config.layout, 30, 600), time.process_time()
    for poll in range(50):
        assert watchdog.check({actor_id: board.read() for actor_id, board in boards.items()}, poll * POLL_S) is None
    return 1000 * (time.process_time() - start_s) / 50


def main() -> None:
    from outrider.engine.startup.resolve import resolve

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any will do")
    parser.add_argument("--groups", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--requests", type=int, default=128)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    given = {
        "model": str(SHAPES / "qwen3-30b-a3b"),
        "tokenizer": args.tokenizer,
        "load_format": "dummy",
        "device": "cpu",
    }
    given |= {"max_num_seqs": args.requests, "max_model_len": 8192, "enable_expert_parallel": True}
    # Every request must be decoding once the warm-up steps are over.
    given["max_prefill_step_ms"] = 1e6
    given |= {"speculative_config": {"method": "ngram", "num_speculative_tokens": DEPTH}}
    given["speculative_config"]["enable_adaptive_verification"] = False
    for dp_size in args.groups:
        config = replace(resolve(parse_options({**given, "data_parallel_size": dp_size})), max_batch_rows=8192)
        runs = [measure(config, args.steps) for _ in range(args.repeats)]
        medians = {role: statistics.median(run[role] for run in runs) for role in sorted(runs[0])}
        listed = "  ".join(f"{role} {time_ms:.2f}" for role, time_ms in medians.items())
        print(f"{dp_size:>3} groups, ms a step: {listed}  (watchdog, ms a poll: {watchdog_poll_ms(config):.2f})")


if __name__ == "__main__":
    main()
