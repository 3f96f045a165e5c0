"""Ray nodes started as KubeRay starts them, each in a network namespace of its own, with no route out."""

import ctypes
import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.servers import HostedServer, still_running, wait_until

_CLONE_NEWNET = 0x40000000
_RAY = str(Path(sys.executable).with_name("ray"))
HEAD = "10.77.0.1"


def ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True, timeout=30)


@contextmanager
def entered(namespace):
    """For this thread, and those that it starts."""

    def join(file):
        assert ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET) == 0

    with open("/proc/thread-self/ns/net") as own, open(f"/run/netns/{namespace}") as other:
        join(other)
        try:
            yield
        finally:
            join(own)


class Cluster(HostedServer):
    """The head's namespace holds the bridge, and the test."""

    def __init__(self, folder, cleanup, environment):
        super().__init__(8000, folder / "nodes.log")
        self.http = httpx.Client(base_url=f"http://{HEAD}:8000", timeout=240, trust_env=False)
        self._cleanup, self._token = cleanup, secrets.token_hex(16)
        own = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self._token, "RAY_TMPDIR": f"/tmp/{self._token[:8]}"}
        own |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "UCX_NET_DEVICES"), "eth0")
        self._environment = os.environ | own | environment
        self.ray_folder = Path(own["RAY_TMPDIR"])
        cleanup.callback(shutil.rmtree, self.ray_folder, ignore_errors=True)
        # Nodes need addresses of their own here.
        for name in ("RAY_ADDRESS", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
            del self._environment[name]
        self.nodes = {}
        namespace = self._add_namespace(1)
        cleanup.enter_context(entered(namespace))
        ip("link add eth0 type bridge")
        self._bring_up(1)

    def _namespace(self, number):
        return f"outrider-{self._token[:8]}-{number}"

    def _add_namespace(self, number):
        ip(f"netns add {self._namespace(number)}")
        self._cleanup.callback(ip, f"netns delete {self._namespace(number)}")
        return self._namespace(number)

    def _bring_up(self, number):
        for words in ("link set lo up", f"address add 10.77.0.{number}/24 dev eth0", "link set eth0 up"):
            ip(f"-n {self._namespace(number)} {words}")

    def start(self, parameters):
        """Takes a group's `rayStartParams`. The first node is the head. Returns the node's number."""
        number = len(self.nodes) + 1
        if number > 1:
            ip(f"link add link{number} type veth peer name eth0 netns {self._add_namespace(number)}")
            ip(f"link set link{number} master eth0 up")
            self._bring_up(number)
        flags = shlex.split(" ".join(f"--{name}={value}" for name, value in parameters.items()))
        flags += [f"--address={HEAD}:6379" if number > 1 else "--head", f"--node-ip-address=10.77.0.{number}"]
        command = ["ip", "netns", "exec", self._namespace(number), _RAY, "start", "--block", *flags]
        with self.log.open("a") as output:
            options = {"env": self._environment, "cwd": self.log.parent, "start_new_session": True}
            self.nodes[number] = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, **options)
        self._cleanup.callback(self.kill, number)
        wait_until(lambda: self.probe(number, {"port": 52365, "path": "/api/healthz"}), 120, f"node {number}")
        return number

    def probe(self, number, http_get):
        with suppress(httpx.TransportError):
            return self.http.get(f"http://10.77.0.{number}:{http_get['port']}{http_get['path']}").is_success
        return False

    def processes(self, number):
        command = ["ip", "netns", "pids", self._namespace(number)]
        pids = set(map(int, subprocess.run(command, capture_output=True, text=True).stdout.split())) - {os.getpid()}
        return [each for each in psutil.process_iter() if each.pid in pids]

    def kill(self, number):
        for process in (doomed := self.processes(number)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: not still_running(doomed), 30, f"node {number} to end")

    def set_link(self, number, state):
        """Off the bridge, packets vanish without a word, as behind a failed switch."""
        ip(f"link set link{number} {'master eth0' if state == 'up' else 'nomaster'}")

    def _applications(self, method, **options):
        url, headers = f"http://{HEAD}:8265/api/serve/applications/", {"Authorization": f"Bearer {self._token}"}
        return self.http.request(method, url, headers=headers, **options).raise_for_status()

    def apply(self, config):
        self._applications("PUT", content=json.dumps(config))
        wait_until(self.is_healthy, 400, f"the application; see {self.log}")

    def is_healthy(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False


@contextmanager
def cluster(folder, **environment):
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2, for network namespaces")
    with ExitStack() as cleanup:
        yield Cluster(folder, cleanup, environment)
