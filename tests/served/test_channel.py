import subprocess
import sys

import pytest
import zmq

from outrider.actors import channel
from outrider.actors.channel import Inbox, Outbox
from outrider.actors.folders import SocketFolder
from outrider.actors.role_actor import RoleActor
from outrider.engine.config.parallel import SCHEDULER, VERIFIER, ActorId
from outrider.engine.messages import Abort
from outrider.models.errors import PeerLost


def test_both_transports_deliver_in_order(tmp_path):
    inbox, outbox = Inbox(tmp_path / "inbox"), Outbox()
    for address in (inbox.open_to_network("127.0.0.1"), inbox.local_address):
        sent, received = [Abort(1, str(index)) for index in range(2000)], []
        for message in sent:
            outbox.send(address, message)
        while len(received) < len(sent) and (batch := inbox.receive(10)):
            received += batch
        assert received == sent


def test_the_network_address_is_useless_without_its_key(tmp_path):
    inbox, outbox = Inbox(tmp_path / "inbox"), Outbox()
    place, _ = inbox.open_to_network("127.0.0.1").split(" ")
    outbox.send(f"{place} {zmq.curve_keypair()[0].decode()}", Abort(1, "with another key"))
    with zmq.Context.instance().socket(zmq.PUSH) as plain:
        plain.linger = 0
        plain.connect(place)
        plain.send(b"with no key")
        assert inbox.receive(1) == []


def test_a_full_channel_refuses_the_message_and_keeps_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(channel, "_MAX_QUEUED_MESSAGES", 10)
    outbox, sent = Outbox(), [Abort(1, str(index)) for index in range(12)]
    assert [outbox.send(f"ipc://{tmp_path}/late", message) for message in sent] == [True] * 10 + [False] * 2
    inbox, received = Inbox(tmp_path / "late"), []
    while len(received) < 10 and (batch := inbox.receive(10)):
        received += batch
    assert received == sent[:10]


def test_a_role_fails_at_a_full_channel_to_another_role_but_not_to_an_ingress(tmp_path, monkeypatch):
    monkeypatch.setattr(channel, "_MAX_QUEUED_MESSAGES", 1)
    shell, nobody = RoleActor(ActorId(SCHEDULER), tmp_path / "sockets", True), f"ipc://{tmp_path}/nobody"
    shell._addresses, shell._is_halted = {ActorId(VERIFIER): nobody}, False
    for to in (nobody, nobody, ActorId(VERIFIER)):
        shell._send(to, Abort(1, "a"))
    with pytest.raises(PeerLost, match="verifier of group 0 is full"):
        shell._send(ActorId(VERIFIER), Abort(1, "a"))


def test_a_killed_process_folder_is_removed_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = "from outrider.actors.folders import SocketFolder; print(SocketFolder().path, flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        [theirs] = tmp_path.iterdir()
        SocketFolder(tmp_path / "first").remove()
        assert list(tmp_path.iterdir()) == [theirs]
        owner.kill()
    assert list(tmp_path.iterdir()) == [theirs]
    own = SocketFolder(tmp_path / "second")
    assert list(tmp_path.iterdir()) == [own.path]
