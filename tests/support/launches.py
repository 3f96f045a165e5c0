"""Either command, from its first moment on, for servers that may never come up."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.support.servers import OUTRIDER, Server, free_port, still_running, titles_of, wait_until

COMMANDS = ["outrider serve", "serve run"]


class Launch(Server):
    def wait_until_healthy(self):
        wait_until(self.is_healthy, 400, f"the server to start; see {self.log}")
        return self

    def wait_for_log(self, text, timeout_s=240):
        wait_until(lambda: text in self.log.read_text(), timeout_s, f"{text!r} in {self.log}")

    def status_of(self, path):
        with suppress(httpx.TransportError):
            return self.http.get(path, timeout=2).status_code
        return None

    def titled(self, part):
        return [each for each, title in titles_of(self.family()) if part in title]


def _words(command, model, options, host, port, folder):
    if command == "outrider serve":
        (folder / "options.yaml").write_text(json.dumps(options))
        return [*OUTRIDER, "serve", model, f"--host={host}", f"--port={port}", "--config", folder / "options.yaml"]
    application = {"name": "outrider", "import_path": "outrider.deploy.app:build", "args": {"model": model, **options}}
    config = {"http_options": {"host": host, "port": port}, "applications": [application]}
    (folder / "serve.yaml").write_text(json.dumps(config))
    return [Path(sys.executable).with_name("serve"), "run", folder / "serve.yaml"]


@contextmanager
def launched(command, model, options, folder, port=None, host="127.0.0.1", **popen_options):
    """On leaving, kills whatever is left."""
    folder.mkdir(exist_ok=True)
    port, log = port or free_port(), folder / "server.log"
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with log.open("a") as output:
        words = _words(command, model, options, host, port, folder)
        process = psutil.Popen(words, stdout=output, stderr=subprocess.STDOUT, start_new_session=True, **popen_options)
    try:
        yield Launch(process, port, log)
    finally:
        kill_session(process)
        process.wait(30)


def kill_session(leader):
    for process in session_of(leader):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def session_of(leader):
    """Unlike its children, these are still found once it has died."""
    members = []
    for process in psutil.process_iter():
        with suppress(ProcessLookupError):
            if os.getsid(process.pid) == leader.pid:
                members.append(process)
    return still_running(members)
