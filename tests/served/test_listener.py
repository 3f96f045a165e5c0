"""The port that an ingress answers itself."""

import asyncio

import pytest

from outrider.deploy.listener import HttpAddress, Listener, bind
from outrider.models.errors import StartupError

REQUEST = b"POST / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: 4\r\n\r\n"


@pytest.fixture
def address():
    with bind(HttpAddress("127.0.0.1", 0)) as reserved:
        yield HttpAddress(*reserved.getsockname())


async def greet(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b"hello"})


def test_a_port_is_refused_while_in_use_and_free_straight_after(address):
    async def scenario():
        listener = Listener(greet, address)
        reader, writer = await asyncio.open_connection(*address)
        writer.write(REQUEST + b"body")
        # The server closes first, so its end of the connection lingers.
        assert b"hello" in await reader.read()
        writer.close()
        with pytest.raises(StartupError, match="Choose another --host or --port"):
            Listener(greet, address)
        listener.close()
        await listener._serving

    for _ in range(2):
        asyncio.run(asyncio.wait_for(scenario(), 20))


@pytest.mark.parametrize("sent", [b"bo", b"body"])
def test_a_disconnect_cancels_the_route_quietly(address, sent, caplog):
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

        listener = Listener(wait_for_ever, address)
        _, writer = await asyncio.open_connection(*address)
        writer.write(REQUEST + sent)
        await has_begun.wait()
        writer.close()
        await was_cancelled.wait()
        listener.close()
        await listener._serving

    asyncio.run(asyncio.wait_for(scenario(), 20))
    assert not caplog.text
