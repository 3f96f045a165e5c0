"""Several ranks, behind a driver process that owns the Ray actors.

Ray changes its process's environment, signal handlers and output, so it is kept out of the caller's. The driver has a
session of its own, which a terminal's Ctrl-C does not reach, and it stops when its caller is gone.
"""

import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import deque
from contextlib import suppress
from typing import IO, Any, NoReturn

import msgspec
import zmq

from ...models.errors import StartupError
from ..config.capture import OfflineCaptureOptions
from ..config.engine_config import EngineConfig
from ..config.options import Options
from ..config.timeouts import ready_timeout_s
from ..requests.errors import GenerationError
from ..requests.types import Output, Request
from .calls import STOP_TIMEOUT_S, Call, CallName, Launch, Reply, end_session

logger = logging.getLogger(__name__)

# Run and not imported: this package knows no Ray.
_DRIVER = "outrider.deploy.offline"
_POLL_MS = 100
_SILENCE_S = 60.0


class RemoteEngine:
    def __init__(self, config: EngineConfig) -> None:
        self.capture_failure: str | None = None
        # Enough to keep every DP group full. The rest wait here, where a heartbeat need not list them.
        self._max_open = 2 * config.max_requests * config.layout.dp_size
        self._waiting: deque[Request] = deque()
        self._open: set[str] = set()
        self._aborted: set[str] = set()
        self._num_calls = 0
        self._failure = "it was closed."
        self._driver = _Driver(_actors_options(config))
        self._stop = weakref.finalize(self, self._driver.stop)
        try:
            self._call("start", ready_timeout_s())
        except GenerationError:
            raise StartupError(self._failure) from None
        except BaseException:
            self.close()
            raise

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._open)

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def abort(self, request_id: str) -> None:
        self._aborted.add(request_id)

    def advance(self) -> list[Output]:
        outputs = [each for each in self._call("advance").outputs if each.request_id in self._open]
        self._open -= {each.request_id for each in outputs}
        return outputs

    def flush(self) -> None:
        self._call("flush")

    def metrics(self) -> str:
        return self._call("metrics").text

    def close(self) -> None:
        self._stop()

    def _call(self, name: CallName, silence_s: float = _SILENCE_S) -> Reply:
        if not self._stop.alive:
            self._fail(self._failure)
        if self._aborted:
            self._waiting = deque(each for each in self._waiting if each.request_id not in self._aborted)
            self._open -= self._aborted
        requests = [self._waiting.popleft() for _ in range(min(len(self._waiting), self._max_open - len(self._open)))]
        self._open |= {each.request_id for each in requests}
        self._num_calls += 1
        reply = self._driver.ask(Call(self._num_calls, name, requests, list(self._aborted)), silence_s)
        self._aborted.clear()
        if reply.failure:
            self._fail(reply.failure)
        self.capture_failure = reply.capture_failure
        return reply

    def _fail(self, cause: str) -> NoReturn:
        self._failure = cause
        self.close()
        raise GenerationError(f"the engine is lost: {cause}")


def _actors_options(config: EngineConfig) -> Options:
    """Pins what the caller has resolved. Logs are JSON, so that they can be told from Ray's own output."""
    changes: dict[str, Any] = {"device": config.device, "log_level": "warning", "log_format": "json"}
    if config.capture:
        changes["save_hidden_states_config"] = OfflineCaptureOptions.model_construct(**dict(config.capture.options))
    return config.pinned_options.model_copy(update=changes)


def _callers_ray() -> tuple[str | None, dict[str, object] | None]:
    """Its address, and the runtime environment of the caller's job."""
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        context = ray.get_runtime_context()
        return context.gcs_address, dict(context.runtime_env)
    address = os.environ.get("RAY_ADDRESS")
    return (address if address and address != "local" else None), None


class _Driver:
    def __init__(self, options: Options) -> None:
        self._launch = Launch(options, tempfile.mkdtemp(prefix="outrider-llm-"), os.getpid(), *_callers_ray())
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.connect(self._launch.address)
        # The actors must find what the caller finds, such as a drafter beside its script.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = [sys.executable, "-P", "-u", "-m", _DRIVER]
        self._process = subprocess.Popen(command, env=environment, start_new_session=True, **streams)
        self._last_lines: deque[str] = deque(maxlen=1)
        self._reader = threading.Thread(target=self._read_log, args=(self._process.stdout,), daemon=True)
        self._reader.start()

    def _tell(self, data: bytes, is_last: bool = False) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(data)
            (self._process.stdin.close if is_last else self._process.stdin.flush)()

    def ask(self, call: Call, silence_s: float) -> Reply:
        """Counts its own polls and not the clock, so a paused machine is not a failure.

        It drops replies to interrupted calls.
        """
        if call.name == "start":
            self._tell(pickle.dumps(self._launch))
        self._socket.send(msgspec.msgpack.encode(call))
        silent_ms = 0
        while silent_ms < silence_s * 1000:
            if self._socket.poll(_POLL_MS):
                reply, silent_ms = msgspec.msgpack.decode(self._socket.recv(), type=Reply), 0
                if reply.number == call.number:
                    return reply
            elif (code := self._process.poll()) is not None:
                self._reader.join(1)
                last_words = "".join(f" Its last line: {line!r}." for line in self._last_lines)
                return Reply(call.number, failure=f"the process that drives Ray ended with code {code}.{last_words}")
            else:
                silent_ms += _POLL_MS
        return Reply(call.number, failure=f"the process that drives Ray has been silent for {silence_s:g} s.")

    def _read_log(self, output: IO[bytes]) -> None:
        with output:
            for data in output:
                line = data.decode(errors="replace").strip()
                try:
                    record = json.loads(line)
                    logger.log(logging.getLevelNamesMapping()[record["level"]], "%s", record["message"])
                except (ValueError, TypeError, KeyError):
                    logger.debug("%s", line)
                    self._last_lines.extend([line] if line else [])

    def stop(self) -> None:
        # A forked copy of the caller does not own the driver.
        if os.getpid() != self._launch.caller_pid:
            return
        try:
            # Closing alone would go unseen while a forked copy has the pipe.
            self._tell(b"stop", is_last=True)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_TIMEOUT_S)
        finally:
            end_session(self._process.pid)
            self._process.poll()
            self._socket.close(linger=0)
            self._context.term()
            shutil.rmtree(self._launch.folder, ignore_errors=True)
