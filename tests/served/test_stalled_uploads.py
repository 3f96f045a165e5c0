"""Both ways in close the connection of a stalled upload."""

import socket

import pytest

from tests.support.servers import serve_run

pytestmark = pytest.mark.slow


def check_uploads(server):
    def begin(path, length):
        connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n{{".encode())
        return connection

    with begin("/v1/completions", 100) as stalled, begin("/v1/messages", 2**25 + 1) as too_long:
        assert too_long.recv(4096).startswith(b"HTTP/1.1 413")
        reply = b"".join(iter(lambda: stalled.recv(4096), b""))
    assert reply.startswith(b"HTTP/1.1 408") and b"the request body stopped" in reply
    assert server.http.post("/v1/completions", content=b" " * 2**25 + b"{}").status_code == 413
    assert server.http.post("/v1/completions", json={"prompt": ">"}).status_code == 200


def test_on_the_ingress_own_port(server):
    check_uploads(server)


def test_behind_serves_proxy(scripted, tmp_path):
    with serve_run(scripted, {"dtype": "float32"}, tmp_path) as server:
        check_uploads(server)
