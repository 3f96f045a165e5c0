"""`serve run` with HAProxy in place of Serve's Python proxy."""

import pytest

from tests.support.checkpoints import COUNTING, ENDLESS
from tests.support.servers import serve_run, still_running, titles_of, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(scripted, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_SERVE_ENABLE_HA_PROXY", "1")
        patch.setenv("RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S", "3600")
        patch.setenv("RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD", "0")
        patch.setenv("RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S", "0")
        patch.setenv("RAY_SERVE_HAPROXY_LOG_TARGET", "stderr")
        with serve_run(scripted, {"num_gpu_blocks_override": 4096}, tmp_path_factory.mktemp("server")) as started:
            # The Python proxy stands in until HAProxy knows the ingress, and a kept connection would stay with it.
            started.http.headers["Connection"] = "close"
            wait_until(lambda: is_reached_directly(started), 60, "HAProxy to reach the ingress")
            yield started


def is_reached_directly(server):
    [ingress] = [each for each, title in titles_of(server.family()) if "outrider:Ingress" in title]
    proxies = [each for each, title in titles_of(server.family()) if title.endswith("/haproxy")]
    with server.http.stream("POST", "/v1/completions", json=for_ever(True), timeout=60) as reply:
        lines = reply.iter_lines()
        next(lines)
        ports = {each.laddr.port for each in ingress.net_connections("tcp")}
        links = [each for proxy in still_running(proxies) for each in proxy.net_connections("tcp")]
        return any(each.raddr and each.raddr.port in ports for each in links)


def for_ever(stream):
    return {"prompt": ENDLESS, "temperature": 0, "max_tokens": 60_000, "stream": stream}


def test_a_requests_id_is_echoed_once(server):
    assert server.http.get("/version", headers={"X-Request-Id": "a-7"}).headers.get_list("X-Request-Id") == ["a-7"]


def test_a_chat_streams(server):
    hello = [{"role": "user", "content": "hello"}]
    chunks = server.openai.chat.completions.create(model="", messages=hello, temperature=0, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == COUNTING


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_the_request(server, stream):
    wait_until(lambda: not server.metrics()["num_requests_running"], 10, "earlier requests to end")
    before = server.metrics()
    with server.connection_with(for_ever(stream)):
        wait_until(lambda: server.metrics()["num_requests_running"], 60, "the request to run")
    wait_until(lambda: (server.metrics() - before)["request_success/abort"] == 1, 10, "the abort")
