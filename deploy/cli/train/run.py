"""One run over a file: keeps the engine full with the prompts that are yet to be learnt, and follows the trainer."""

import math
import sys
import time
from collections import defaultdict
from pathlib import Path

from msgspec.structs import replace
from tqdm import tqdm

from ....engine.config.engine_config import EngineConfig
from ....engine.offline.engines import start_engine
from ....engine.requests.errors import GenerationError, RequestError
from ....engine.training.folder import LATEST
from ....engine.training.sizes import buffer_rows
from ..bench.server import sum_metrics
from ..capture.jobs import Job, Requester
from .backlog import Backlog
from .history import PLOT_FILE, Point, read_history, save_history

_PREFIX = "outrider:trainer_"
_POLL_S, _REST_S = 1.0, 0.01
# The trainer takes in the last answers only once the engine has been idle for a moment.
_QUIET_POLLS = 3
# More at once would fill the trainer's buffer in bursts, and on a CPU would hold back its first step for minutes.
_MAX_OPEN = {"cpu": 64, "cuda": 256}
_MAX_RESTARTS = 3


class TrainRun:
    def __init__(self, config: EngineConfig, requester: Requester, jobs: list[Job]) -> None:
        assert config.training is not None
        self._folder, self._title = (
            Path(config.training.options.output_directory),
            f"{config.draft_method} for {config.model_name}",
        )
        self._history = read_history(self._folder)
        self._earlier = self._history.points[-1] if self._history.points else Point(0, 0, 0, 1, 0)
        self._learnt_earlier, self._num_jobs = list(self._history.learnt), len(jobs)
        learnt = set(self._learnt_earlier)
        # By their digests, which mixes a file that is sorted by topic.
        self._waiting = sorted((job for job in jobs if job.key not in learnt), key=lambda job: job.key)
        self._requester = requester
        max_open = min(_MAX_OPEN[config.device], config.max_requests) * config.layout.dp_size
        self._backlog = Backlog(max_open, buffer_rows(config))
        self._open: dict[str, Job] = {}
        self._answered: list[str] = []
        self._figures: defaultdict[str, float] = defaultdict(float)
        self.is_interrupted, self.failure = False, ""
        self._engine = start_engine(config)
        self._began_s = time.monotonic()

    def interrupt(self) -> None:
        self.is_interrupted = True

    def close(self) -> None:
        self._engine.close()

    def run(self, minutes: float | None) -> None:
        end_s, num_quiet = self._began_s + 60 * (minutes or math.inf), 0
        progress = tqdm(total=self._num_jobs, initial=self._num_jobs - len(self._waiting), unit="prompt", smoothing=0)
        try:
            with progress:
                while (
                    num_quiet < _QUIET_POLLS and time.monotonic() < end_s and not (self.is_interrupted or self.failure)
                ):
                    self._work(progress, time.monotonic() + _POLL_S)
                    self._poll(progress)
                    is_busy = self._waiting or self._open or self._figures["steps_due"]
                    num_quiet = 0 if is_busy else num_quiet + 1
                self._waiting = []
                for request_id in self._open:
                    self._engine.abort(request_id)
                while self._figures["saved_version"] < self._figures["promoted_version"] and not self.failure:
                    self._work(progress, time.monotonic() + _POLL_S)
                    self._poll(progress)
        except GenerationError as error:
            self.failure = str(error)
        self._save()
        if not (self.failure or self.is_interrupted or self._figures["saved_version"]):
            self.failure = (
                "no head has beaten plain decoding yet. Give it more prompts, longer answers or more minutes."
            )

    def _work(self, progress: tqdm, until_s: float) -> None:
        while time.monotonic() < until_s:
            while self._waiting and self._backlog.has_room:
                job = self._waiting.pop()
                try:
                    request = replace(self._requester.request(job), capture=None)
                except RequestError as error:
                    self._skip(progress, job, str(error))
                    continue
                self._open[request.request_id] = job
                self._backlog.note_request(request)
                self._engine.submit(request)
            for output in self._engine.advance():
                if output.finish_reason:
                    self._backlog.note_end(output)
                if output.finish_reason == "error":
                    self._skip(progress, self._open.pop(output.request_id), str(output.stop_reason))
                elif output.finish_reason:
                    self._answered.append(self._open.pop(output.request_id).key)
                    progress.update()
            if not self._engine.is_busy:
                time.sleep(_REST_S)

    def _skip(self, progress: tqdm, job: Job, problem: str) -> None:
        progress.write(f"line {job.item.line} is skipped: {problem}", file=sys.stderr)
        progress.update()

    def _poll(self, progress: tqdm) -> None:
        sums, before = sum_metrics(self._engine.metrics()), self._figures
        own = {
            name.removeprefix(_PREFIX).removesuffix("_total"): each
            for name, each in sums.items()
            if name.startswith(_PREFIX)
        }
        self._figures = now = defaultdict(float, own)
        self._backlog.share_due = now["steps_due"] / max(1.0, now["steps"] + now["steps_due"])
        steps, version = self._earlier.steps + int(now["steps"]), int(now["promoted_version"])
        shown = f"step {steps}, {now['steps_due']:.0f} due, loss {now['loss']:.2f}, head {version}"
        progress.set_postfix_str(shown + (f", length {now['held_out_length']:.2f}" if now["held_out_length"] else ""))
        if now["failed_saves"]:
            self.failure = (
                f"a head could not be saved in {str(self._folder)!r}. The same command goes on from the last."
            )
        elif now["restarts"] >= _MAX_RESTARTS:
            self.failure = f"the trainer failed {_MAX_RESTARTS} times. The warnings above have the cause."
        if now["candidate_length"] != before["candidate_length"] and now["held_out_length"]:
            seconds = self._earlier.seconds + time.monotonic() - self._began_s
            self._history.points.append(Point(round(seconds, 1), steps, version, now["held_out_length"], now["loss"]))
            # An answer that is still in the buffer is lost with it, so only the share that is trained on counts.
            num_learnt = round((1 - self._backlog.share_due) * len(self._answered)) if version else 0
            self._history.learnt = self._learnt_earlier + self._answered[:num_learnt]
            self._save()

    def _save(self) -> None:
        try:
            if self._history.points:
                save_history(self._folder, self._history, self._title)
        except OSError as error:
            self.failure = (
                self.failure or f"the progress could not be saved in {str(self._folder)!r}: {error.strerror}."
            )

    def summary(self) -> str:
        done = f"{len(self._answered)} prompts were answered, and {self._figures['steps']:.0f} steps were trained."
        if not ((self._folder / LATEST).exists() and self._history.points):
            return done
        return (
            f"{done} {str(self._folder / LATEST)!r} has an acceptance length of {self._history.points[-1].length:.2f} "
            f"on held-out answers. {str(self._folder / PLOT_FILE)!r} shows it over time."
        )
