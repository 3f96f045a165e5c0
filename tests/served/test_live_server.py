"""One server for each command, which meets rivals, strangers, floods and frozen processes, and is then killed."""

import json
import resource
import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import grpc
import httpx
import psutil
import pytest

from tests.support.drills import batch_of, complete
from tests.support.launches import COMMANDS, launched, session_of
from tests.support.servers import still_running, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
MAX_FILES = 2048
REPLICA_METHODS = [
    f"/ray.serve.ASGIService/HandleRequest{kind}"
    for kind in ("", "Streaming", "WithRejection", "WithRejectionStreaming")
]
# One for each of Ray's other gRPC servers. With an empty request, none changes anything.
OTHER_METHODS = [
    "/ray.rpc.CoreWorkerService/GetCoreWorkerStats",
    "/ray.rpc.NodeManagerService/GetSystemConfig",
    *(
        "/ray.rpc.ObjectManagerService/Pull",
        "/ray.rpc.NodeInfoGcsService/GetAllNodeInfo",
        "/ray.rpc.LogService/ListLogs",
    ),
]


@pytest.fixture(scope="module", params=COMMANDS)
def server(request, tiny, tmp_path_factory):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_FILES, MAX_FILES))

    with launched(request.param, tiny, {}, tmp_path_factory.mktemp("server"), preexec_fn=limit_files) as started:
        started.command = request.param
        yield started.wait_until_healthy()


def token_of(server):
    path = Path(server.process.environ()["HOME"], ".ray", "auth_token")
    assert not path.stat().st_mode & 0o077
    return path.read_text().strip()


def code_of(port, method, metadata=()):
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary(method)(b"", timeout=10, metadata=metadata)
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def guard_of(port):
    with suppress(httpx.TransportError):
        return f"HTTP {httpx.get(f'http://127.0.0.1:{port}/metrics', trust_env=False).status_code}"
    if (codes := {code_of(port, method) for method in REPLICA_METHODS + OTHER_METHODS}) != {"UNAVAILABLE"}:
        return " ".join(codes - {"UNIMPLEMENTED"})
    with socket.create_connection(("127.0.0.1", port), timeout=10) as connection:
        # The start of ZeroMQ's greeting. The answer names the security mechanism.
        connection.sendall(b"\xff" + bytes(8) + b"\x7f\x03")
        return connection.makefile("rb").read(32)[12:].rstrip(b"\0").decode()


def test_every_port_but_the_apis_refuses_a_caller_without_the_token(server):
    ports = {
        each.laddr: process.cmdline()[0].strip()
        for process in still_running(server.family())
        for each in process.net_connections("tcp")
        if each.status == psutil.CONN_LISTEN and each.laddr.port != server.port
    }
    guards = {(title, *address): guard_of(address.port) for address, title in ports.items()}
    print(*guards.items(), sep="\n")
    assert not {key: each for key, each in guards.items() if each not in ("UNAUTHENTICATED", "HTTP 401", "CURVE")}
    exposed = {address.port: title for address, title in ports.items() if not address.ip.endswith("127.0.0.1")}
    assert len(exposed) >= 2 and all("ServeReplica" in title for title in exposed.values())
    for port in exposed:
        for method in REPLICA_METHODS:
            assert code_of(port, method) == "UNAUTHENTICATED"
            assert code_of(port, method, [("authorization", "Bearer wrong")]) == "UNAUTHENTICATED"
        right = [("authorization", f"Bearer {token_of(server)}")]
        assert code_of(port, REPLICA_METHODS[0], right) not in ("UNAUTHENTICATED", "UNIMPLEMENTED", "UNAVAILABLE")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_second_server_on_the_port_fails(server, command, tiny, tmp_path):
    with launched(command, tiny, {}, tmp_path, server.port) as second:
        assert second.process.wait(120) != 0
        words = ("cannot listen on 127.0.0.1:", "Failed to bind to address '127.0.0.1:")
        assert any(f"{each}{server.port}" in second.log.read_text() for each in words)
        wait_until(lambda: not session_of(second.process), 30, "its processes to end")
    assert server.is_healthy()


def test_a_typo_in_an_update_leaves_serve_run_serving(server):
    if server.command == "outrider serve":
        pytest.skip("it takes no updates")
    [dashboard] = [each for each in server.family() if any("dashboard/dashboard.py" in word for word in each.cmdline())]
    [port, *_] = sorted(
        each.laddr.port for each in dashboard.net_connections("tcp") if each.status == psutil.CONN_LISTEN
    )
    url, headers = f"http://127.0.0.1:{port}/api/serve/applications/", {"Authorization": f"Bearer {token_of(server)}"}
    config = json.loads((server.log.parent / "serve.yaml").read_text())

    def apply(status, **changes):
        [application] = config["applications"]
        changed = config | {"applications": [application | {"args": application["args"] | changes}]}
        server.http.put(url, headers=headers, json=changed).raise_for_status()
        wait_until(lambda: status in server.http.get(url, headers=headers).text, 240, status)

    apply("DEPLOY_FAILED", max_modle_len=5)
    assert server.is_healthy()
    apply('"status": "RUNNING"')


def test_more_silent_connections_than_files_keep_nobody_out_and_are_closed(server):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ExitStack() as flood:
        for _ in range(MAX_FILES + 500):
            last = flood.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=90))
        with httpx.Client(base_url=server.http.base_url, trust_env=False, timeout=30) as newcomer:
            assert newcomer.get("/live").status_code == 200
            assert newcomer.post("/v1/completions", json={"prompt": [5], "max_tokens": 2}).status_code == 200
        assert last.recv(1) == b""


@pytest.mark.parametrize("fire", ["kill", "suspend"])
def test_serves_controller_is_replaced_while_requests_go_on(server, fire):
    expected, [controller] = complete(server, *batch_of(2, 8)), server.titled("ServeController")
    replicas = set(server.titled("ServeReplica"))
    getattr(controller, fire)()

    def is_replaced():
        assert complete(server, *batch_of(2, 8)) == expected
        time.sleep(1)
        return not still_running([controller]) and server.titled("ServeController")

    wait_until(is_replaced, 90, "a new controller")
    assert set(server.titled("ServeReplica")) == replicas


@pytest.mark.parametrize("title", [":Ingress", "ProxyActor"])
def test_a_frozen_ingress_or_proxy_is_replaced(server, title):
    if title == "ProxyActor" and server.command == "outrider serve":
        pytest.skip("it has no proxy")
    expected, [frozen] = complete(server, *batch_of(2, 8)), server.titled(title)
    frozen.suspend()
    began_s = time.monotonic()
    wait_until(lambda: server.status_of("/health") == 200, 240, "its successor")
    print(f"the outage lasted {time.monotonic() - began_s:.1f} s")
    assert complete(server, *batch_of(2, 8)) == expected and not still_running([frozen])
    server.wait_for_log("has not answered for 15 s", 10)


def test_a_killed_command_leaves_no_process(server):
    server.process.kill()
    wait_until(lambda: not session_of(server.process), 30, "its processes to end")
