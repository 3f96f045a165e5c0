"""HTTPS on the port that an ingress answers itself."""

import asyncio
import resource
import socket
import ssl
import subprocess
from contextlib import asynccontextmanager, closing, suppress

import pytest
import uvloop

from outrider.deploy.api.server import connections
from outrider.deploy.api.server.listener import HttpAddress, Listener, ReservedPort
from outrider.deploy.api.server.settings import ListenSettings
from outrider.models.errors import StartupError

REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
# The head of a record that announces a ClientHello.
HALF_A_HELLO = b"\x16\x03\x01\x02\x00\x01"
on_either_loop = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


def make_certificate(folder, name):
    words = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key -out {name}.crt"
    words += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *words.split()], cwd=folder, check=True, capture_output=True)


@pytest.fixture(autouse=True)
def certificates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("server", "client"):
        make_certificate(tmp_path, name)


async def greet(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"5")]})
    await send({"type": "http.response.body", "body": scope["scheme"].encode()})


@asynccontextmanager
async def serving(**more):
    settings = ListenSettings.parse({"ssl_certfile": "server.crt", "ssl_keyfile": "server.key", **more})
    with closing(ReservedPort(HttpAddress("127.0.0.1", 0))) as port:
        async with asyncio.timeout(30):
            listener = Listener(greet, settings.ssl_context())
            await listener.start(port.lender_address)
            yield port.address
            listener.close()
            await listener._serving


def trusting():
    return ssl.create_default_context(cafile="server.crt")


async def rest_of(reader):
    with suppress(OSError):
        return await reader.read()
    return b""


async def answer_from(address, context):
    reader, writer = await asyncio.open_connection(*address, ssl=context)
    with closing(writer):
        writer.write(REQUEST)
        return await rest_of(reader)


@on_either_loop
def test_it_answers_over_tls_and_never_in_plain_text(run, caplog):
    async def scenario():
        async with serving() as address:
            assert b"HTTP" not in await answer_from(address, None)
            assert (await answer_from(address, trusting())).endswith(b"\r\n\r\nhttps")

    run(scenario())
    assert not caplog.text


@pytest.mark.parametrize(
    ("demand", "shown", "is_served"),
    [(2, "client", True), (2, None, False), (2, "server", False), (1, None, True), (1, "server", False)],
)
def test_clients_certificates_are_checked(demand, shown, is_served):
    async def scenario():
        context = trusting()
        if shown:
            context.load_cert_chain(f"{shown}.crt", f"{shown}.key")
        async with serving(ssl_ca_certs="client.crt", ssl_cert_reqs=demand) as address:
            assert (await answer_from(address, context)).endswith(b"https") == is_served

    uvloop.run(scenario())


@on_either_loop
def test_a_stalled_handshake_is_closed_and_so_is_silence_after_one(run, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_TIMEOUT_S", 0.5)

    async def scenario():
        async with serving() as address:
            opened = [await asyncio.open_connection(*address, ssl=each) for each in (None, None, trusting())]
            opened[1][1].write(HALF_A_HELLO)
            for reader, writer in opened:
                assert await rest_of(reader) == b""
                writer.close()

    run(scenario())


def is_open(client):
    """Reads beneath TLS, so that the client never says goodbye."""
    client.setblocking(False)
    try:
        while socket.socket.recv(client, 4096):
            pass
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@on_either_loop
@pytest.mark.parametrize("stage", ["silent", "in the handshake", "after the handshake", "after the reply"])
def test_a_flood_loses_its_oldest_connections(run, stage, monkeypatch, caplog):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (16, 16))
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)

    def stall(address):
        client = socket.create_connection(address, timeout=10)
        if stage == "in the handshake":
            client.sendall(HALF_A_HELLO)
        elif stage != "silent":
            client = trusting().wrap_socket(client, server_hostname=address.host)
        if stage == "after the reply":
            client.sendall(REQUEST)
            client.recv(4096)
        return client

    async def scenario():
        async with serving() as address:
            flood = [await asyncio.to_thread(stall, address) for _ in range(24)]
            assert (await answer_from(address, trusting())).endswith(b"https")
            assert sum(map(is_open, flood)) <= 8
            for client in flood:
                client.close()

    run(scenario())
    assert not caplog.text


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"ssl_certfile": "missing.crt", "ssl_keyfile": "server.key"}, "ssl_certfile: cannot read .*missing.crt"),
        ({"ssl_certfile": "server.crt", "ssl_keyfile": "client.key"}, "ssl_keyfile: does not fit"),
        ({"ssl_certfile": "server.key", "ssl_keyfile": "server.crt"}, "ssl_certfile: .* holds no certificate"),
        ({"ssl_certfile": "server.crt", "ssl_keyfile": "locked.key"}, "ssl_keyfile: has a passphrase"),
        ({"ssl_certfile": "server.crt"}, "ssl_certfile: needs ssl_keyfile"),
        ({"ssl_keyfile": "server.key"}, "ssl_keyfile: needs ssl_certfile"),
        ({"ssl_certfile": "server.crt", "ssl_keyfile": "server.key", "ssl_cert_reqs": 2}, "needs ssl_ca_certs"),
        ({"ssl_certfile": "server.crt", "ssl_keyfile": "server.key", "ssl_ciphers": "ROT13"}, "names no cipher"),
    ],
)
def test_settings_that_cannot_work_are_named(given, message):
    subprocess.run("openssl pkey -in server.key -aes256 -passout pass:words -out locked.key".split(), check=True)  # noqa: SIM905
    with pytest.raises(StartupError, match=message):
        ListenSettings.parse(given)


def test_one_file_may_hold_both_key_and_certificate(tmp_path):
    (tmp_path / "both.pem").write_text((tmp_path / "server.key").read_text() + (tmp_path / "server.crt").read_text())
    assert ListenSettings.parse({"ssl_certfile": "both.pem"}).ssl_context()
