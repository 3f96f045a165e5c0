import zmq

from outrider.actors.channel import Inbox, Outbox
from outrider.engine.messages import Abort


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
