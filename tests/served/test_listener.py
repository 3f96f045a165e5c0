"""The port that an ingress answers itself."""

import asyncio
import resource
import socket
from contextlib import asynccontextmanager, closing, suppress

import pytest

from outrider.deploy.api.server import connections, listener
from outrider.deploy.api.server.listener import HttpAddress, Listener, ReservedPort
from outrider.deploy.runtime.exposure import exposure_warning
from outrider.engine.config.options import parse_options
from outrider.models.errors import StartupError
from tests.support.servers import wait_until

REQUEST = b"POST / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: 4\r\n\r\n"
KEPT_ALIVE = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture
def port():
    with closing(ReservedPort(HttpAddress("127.0.0.1", 0))) as reserved:
        yield reserved


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(connections, "HEADER_TIMEOUT_S", 0.3)
    monkeypatch.setattr(connections, "SEND_TIMEOUT_S", 0.3)
    monkeypatch.setattr(listener, "_KEEP_ALIVE_S", 0.2)


@asynccontextmanager
async def serving(application, port):
    async with asyncio.timeout(30):
        started = Listener(application)
        await started.start(port.lender_address)
        yield
        started.close()
        await started._serving


async def greet(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"5")]})
    await send({"type": "http.response.body", "body": b"hello"})


async def answer_to(request, port):
    reader, writer = await asyncio.open_connection(*port.address)
    with closing(writer):
        writer.write(request)
        return await reader.read()


def assert_taken(address):
    with pytest.raises(StartupError, match="Choose another --host or --port"):
        ReservedPort(address)
    # As Serve's proxy binds.
    with socket.socket() as proxy, pytest.raises(OSError, match="in use"):
        proxy.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        proxy.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        proxy.bind(address)


def test_a_port_is_taken_with_or_without_an_ingress_and_free_straight_after():
    async def scenario():
        async with serving(greet, port):
            # The server closes first, so its end of the connection lingers.
            assert b"hello" in await answer_to(REQUEST + b"body", port)
            assert_taken(port.address)

    port = ReservedPort(HttpAddress("127.0.0.1", 0))
    for _ in range(2):
        assert_taken(port.address)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(port.address)
        asyncio.run(scenario())
        wait_until(lambda: not port.is_lent, 10, "the port to come back")
    port.close()
    wait_until(lambda: port._socket.fileno() < 0, 10, "the port to be closed")
    ReservedPort(port.address).close()


@pytest.mark.parametrize("sent", [b"bo", b"body"])
def test_a_disconnect_cancels_the_route_quietly(port, sent, caplog):
    async def scenario():
        has_begun, was_cancelled = asyncio.Event(), asyncio.Event()

        async def wait_for_ever(scope, receive, send):
            has_begun.set()
            try:
                while True:
                    await receive()
            except asyncio.CancelledError:
                was_cancelled.set()
                raise

        async with serving(wait_for_ever, port):
            _, writer = await asyncio.open_connection(*port.address)
            writer.write(REQUEST + sent)
            await has_begun.wait()
            writer.close()
            await was_cancelled.wait()

    asyncio.run(scenario())
    assert not caplog.text


@pytest.mark.parametrize(
    ("first", "trickled"),
    [
        (b"", b""),
        (b"", b"\r\n"),
        (b"GET / HTTP/1.1\r\n", b"A: b\r\n"),
        (KEPT_ALIVE, b"\r\n"),
        (KEPT_ALIVE * 2 + b"GET / HTTP/1.1\r\n", b"A: b\r\n"),
        (b"POST / HTTP/1.1\r\nContent-Length: 99999\r\n\r\n", b"a"),
    ],
    ids=["silent", "blank lines", "headers", "after a reply", "after pipelined replies", "a body that nobody reads"],
)
def test_a_connection_that_completes_no_request_is_closed(port, short_timeouts, first, trickled):
    async def scenario():
        async with serving(greet, port):
            reader, writer = await asyncio.open_connection(*port.address)
            writer.write(first)
            closed = asyncio.create_task(reader.read())
            while not (await asyncio.wait([closed], timeout=0.05))[0]:
                writer.write(trickled)
            with suppress(ConnectionError):
                assert closed.result().count(b"hello") == first.count(b"\r\n\r\n")

    asyncio.run(scenario())


def test_replies_may_take_longer_than_any_timeout(port, short_timeouts):
    async def greet_late(scope, receive, send):
        await asyncio.sleep(0.8)
        await greet(scope, receive, send)

    async def scenario():
        async with serving(greet_late, port):
            assert (await answer_to(KEPT_ALIVE + REQUEST + b"body", port)).count(b"hello") == 2

    asyncio.run(scenario())


def test_a_client_that_never_reads_loses_its_stream(port, short_timeouts):
    async def scenario():
        was_cancelled = asyncio.Event()

        async def talk_for_ever(scope, receive, send):
            await send({"type": "http.response.start", "status": 200})
            try:
                while True:
                    await send({"type": "http.response.body", "body": bytes(2**16), "more_body": True})
                    await asyncio.sleep(0)
            finally:
                was_cancelled.set()

        async with serving(talk_for_ever, port):
            with socket.create_connection(port.address) as client:
                client.sendall(KEPT_ALIVE)
                await was_cancelled.wait()

    asyncio.run(scenario())


@pytest.mark.parametrize("sent", [b"", b"GET / HT", REQUEST + b"bo"], ids=["silent", "headers", "body"])
def test_a_flood_loses_its_oldest_connections_and_no_request(port, sent, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (16, 16))
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)

    async def scenario():
        has_begun, may_end = asyncio.Event(), asyncio.Event()

        async def read_and_greet(scope, receive, send):
            while (await receive())["more_body"]:
                pass
            if not has_begun.is_set():
                has_begun.set()
                await may_end.wait()
            await greet(scope, receive, send)

        async with serving(read_and_greet, port):
            earlier = asyncio.create_task(answer_to(REQUEST + b"body", port))
            await has_begun.wait()
            flood = []
            for _ in range(40):
                flood.append(await asyncio.open_connection(*port.address))
                flood[-1][1].write(sent)
            assert b"hello" in await answer_to(REQUEST + b"body", port)
            may_end.set()
            assert b"hello" in await earlier
            assert sum(not (reader.at_eof() or reader.exception()) for reader, _ in flood) <= 8
            for _, writer in flood:
                writer.close()

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("host", "given", "variable", "warns"),
    [
        *((host, {}, None, True) for host in ("0.0.0.0", "::", "", "10.77.0.1")),
        *((host, {}, None, False) for host in ("127.0.0.1", "127.0.0.2", "localhost", "::1", "::ffff:127.0.0.1")),
        ("0.0.0.0", {"api_key": "secret"}, None, False),
        ("0.0.0.0", {}, "secret", False),
    ],
)
def test_only_a_server_beyond_loopback_with_no_key_is_warned(host, given, variable, warns, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    if variable:
        monkeypatch.setenv("VLLM_API_KEY", variable)
    assert bool(exposure_warning(host, parse_options({"model": "some/model", **given}))) == warns
