"""One run over a file: skips what the directory has, and keeps the engine full with the rest."""

import sys

from tqdm import tqdm

from ...engine.config.resolved import EngineConfig
from ...engine.local import LocalEngine
from ...engine.requests.errors import RequestError
from .jobs import Job, Requester


class CaptureRun:
    def __init__(self, config: EngineConfig, requester: Requester, jobs: list[Job]) -> None:
        assert config.capture is not None
        self.jobs = [job for job in jobs if job.chance < config.capture.options.sample_rate]
        self.directory = config.capture.options.output_directory
        self.is_interrupted = False
        self._requester, self._most_open = requester, 2 * config.max_requests
        self._engine = LocalEngine(config)
        assert self._engine.recorder is not None
        self._writer = self._engine.recorder.writer
        self._open: dict[str, Job] = {}
        self._waiting = self.missing()[::-1]
        self.num_earlier = len(self.jobs) - len(self._waiting)

    @property
    def failure(self) -> str | None:
        return self._writer.failure

    def missing(self) -> list[Job]:
        saved = self._writer.store.keys()
        return [job for job in self.jobs if job.key not in saved]

    def interrupt(self) -> None:
        self.is_interrupted = True

    def run(self, progress: tqdm) -> None:
        waiting = self._waiting
        while (waiting or self._engine.is_busy) and not (self.is_interrupted or self.failure):
            while waiting and len(self._open) < self._most_open:
                self._submit(waiting.pop(), progress)
            for output in self._engine.advance():
                if output.finish_reason:
                    job = self._open.pop(output.request_id)
                    _tell(progress, job, str(output.stop_reason) if output.finish_reason == "error" else None)
        for request_id in self._open:
            self._engine.abort(request_id)
        self._engine.flush()

    def _submit(self, job: Job, progress: tqdm) -> None:
        try:
            request = self._requester.request(job)
        except RequestError as error:
            return _tell(progress, job, str(error))
        self._open[request.request_id] = job
        self._engine.submit(request)


def _tell(progress: tqdm, job: Job, problem: str | None) -> None:
    if problem:
        progress.write(f"line {job.item.line} is skipped: {problem}", file=sys.stderr)
    progress.update()
