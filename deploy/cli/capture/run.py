"""One run over a file: skips what the directory has, and keeps the engine full with the rest."""

import sys

from tqdm import tqdm

from ....engine.capture.store import Store
from ....engine.config.engine_config import EngineConfig
from ....engine.offline.engines import start_engine
from ....engine.requests.errors import GenerationError, RequestError
from .jobs import Job, Requester

# A rank that is replaced loses the records of requests that had just ended.
_MAX_PASSES = 3


class CaptureRun:
    def __init__(self, config: EngineConfig, requester: Requester, jobs: list[Job]) -> None:
        assert config.capture is not None
        self.jobs = [job for job in jobs if job.chance < config.capture.options.sample_rate]
        self.directory = config.capture.options.output_directory
        self.is_interrupted = False
        self._requester, self._max_open = requester, 2 * config.max_requests * config.layout.dp_size
        # Its start publishes what a killed run has left.
        self._engine = start_engine(config)
        self._engine_failure: str | None = None
        self._store = Store(config.capture)
        self._open: dict[str, Job] = {}
        self._skipped: set[str] = set()
        self.num_earlier = len(self.jobs) - len(self.missing())

    @property
    def failure(self) -> str | None:
        return self._engine_failure or self._engine.capture_failure

    def missing(self) -> list[Job]:
        saved = self._store.keys()
        return [job for job in self.jobs if job.key not in saved]

    def interrupt(self) -> None:
        self.is_interrupted = True

    def close(self) -> None:
        self._engine.close()

    def run(self, progress: tqdm) -> None:
        try:
            for _ in range(_MAX_PASSES):
                waiting = [job for job in reversed(self.missing()) if job.key not in self._skipped]
                if not waiting or self.is_interrupted or self.failure:
                    return
                progress.n = len(self.jobs) - len(waiting)
                self._pass_over(waiting, progress)
        except GenerationError as error:
            self._engine_failure = str(error).rstrip(".")

    def _pass_over(self, waiting: list[Job], progress: tqdm) -> None:
        while (waiting or self._engine.is_busy) and not (self.is_interrupted or self.failure):
            while waiting and len(self._open) < self._max_open:
                self._submit(waiting.pop(), progress)
            for output in self._engine.advance():
                if output.finish_reason:
                    job = self._open.pop(output.request_id)
                    self._tell(progress, job, str(output.stop_reason) if output.finish_reason == "error" else None)
        for request_id in self._open:
            self._engine.abort(request_id)
        self._engine.flush()

    def _submit(self, job: Job, progress: tqdm) -> None:
        try:
            request = self._requester.request(job)
        except RequestError as error:
            return self._tell(progress, job, str(error))
        self._open[request.request_id] = job
        self._engine.submit(request)

    def _tell(self, progress: tqdm, job: Job, problem: str | None) -> None:
        if problem:
            self._skipped.add(job.key)
            progress.write(f"line {job.item.line} is skipped: {problem}", file=sys.stderr)
        progress.update()
