"""Clients' parameters, operators' options, and what strangers send to the side channel."""

import asyncio
import json
import time
from functools import cache

import pytest
import yaml
import zmq
from msgspec.structs import replace

from outrider.actors.side_channel import HOST_VARIABLE, PORT_VARIABLE, SideChannel
from outrider.deploy.api.openai.protocol import CompletionBody
from outrider.deploy.api.openai.transfer_params import TransferGate, params_of
from outrider.deploy.api.server.bodies import parse_body
from outrider.deploy.disaggregated import options_of
from outrider.deploy.loopback import loopback_environment
from outrider.engine import LLM, RequestError, StartupError
from outrider.engine.config import transfer
from outrider.engine.config.parallel import TRANSFER, ActorId
from outrider.engine.config.transfer import TransferOptions
from outrider.engine.requests.types import KVSource, Request, Sampling
from outrider.engine.role import Epoch, RoleContext
from outrider.engine.supervision.board import StatusBoard
from outrider.engine.transfer.messages import KeepLease, PeerGone, PeerMessage
from outrider.engine.transfer.protocol import VERSION, LeaseReply, LeaseRequest
from outrider.engine.transfer.role import TransferRole
from tests.simulation.world import cast_for
from tests.support.servers import ROOT, free_port

SOURCE = KVSource("ab" * 32, "127.0.0.1", 5600, "lease")
REQUEST = Request("a", [1, 2], 9, Sampling(0))


def admit(changes, requests=(REQUEST,), **options):
    """Connects to nothing. The addresses are those set aside for documents."""
    body = parse_body(
        CompletionBody, json.dumps({"prompt": "a", "kv_transfer_params": params_of(SOURCE) | changes}).encode()
    )
    gate = TransferGate(TransferOptions(**options), lambda: ["192.0.2.1"])
    return asyncio.run(gate.apply(body.kv_transfer_params, list(requests)))[0]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "::1", "192.0.2.1"])
def test_loopback_and_the_clusters_nodes_are_peers(host):
    source = admit({"remote_host": host, "remote_block_ids": [[3]], "tp_size": 4}).source
    assert source == replace(SOURCE, host=host.replace("localhost", "127.0.0.1"))


def test_configured_peers_replace_those():
    peers = {"kv_connector_extra_config": {"peers": ["198.51.100.0/24"]}}
    assert admit({"remote_host": "198.51.100.7"}, **peers).source
    with pytest.raises(RequestError, match="not one of this server's peers"):
        admit({}, **peers)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({"remote_host": host}, "not one of this server's peers") for host in ("192.0.2.2", "0.0.0.0")),
        *(({"remote_host": host}, "remote_host") for host in ("host.invalid", "127.0.0.1;x", "::1%a b", 1, None)),
        ({"remote_port": 0}, "remote_port"),
        ({"remote_engine_id": "ab" * 32 + "\n"}, "remote_engine_id"),
        ({"remote_request_id": None}, "remote_request_id: is required"),
        ({"remote_prot": 1}, "Did you mean remote_port"),
    ],
)
def test_bad_parameters_are_named(changes, message):
    with pytest.raises(RequestError, match=message):
        admit(changes)


def test_a_server_does_only_its_role_and_for_one_prompt():
    with pytest.raises(RequestError, match="do_remote_prefill is set, but this server's kv_role is kv_producer"):
        admit({}, kv_role="kv_producer")
    with pytest.raises(RequestError, match="do_remote_decode is set"):
        admit({"do_remote_decode": True}, kv_role="kv_consumer")
    with pytest.raises(RequestError, match="for one prompt"):
        admit({}, [REQUEST, REQUEST])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"kv_transfer_config": {"kv_connector": "LMCacheConnectorV1"}}, "'NixlConnector' or 'UcxConnector'"),
        ({"kv_transfer_config": {"kv_role": "kv_both"}}, "sets kv_role and peers itself"),
        ({"kv_transfer_config": {"kv_connector_extra_config": {"peers": ["decode-0"]}}}, "peers.0"),
        ({"kv_transfer_config": {"kv_connector_extra_config": {"kv_lease_duration": 0}}}, "kv_lease_duration"),
        (
            {
                "kv_transfer_config": {
                    "kv_connector": "UcxConnector",
                    "kv_connector_extra_config": {"backends": ["GDS"]},
                }
            },
            "only UCX",
        ),
        ({"decode": {"dtype": "float16"}}, "decode.dtype: a side can have only"),
        ({"decode": 2}, "must be a mapping"),
    ],
)
def test_bad_options_are_named(args, message):
    with pytest.raises(StartupError, match=message):
        options_of("decode", {"model": "m", **args})


def test_the_shipped_config_gives_each_side_its_own_options():
    [application] = yaml.safe_load((ROOT / "deploy" / "disaggregated.yaml").read_text())["applications"]
    sides = [options_of(side, application["args"]) for side in ("prefill", "decode")]
    assert [(each.kv_transfer_config.kv_role, each.max_num_seqs) for each in sides] == [
        ("kv_producer", 4),
        ("kv_consumer", 16),
    ]


def test_a_missing_library_and_the_offline_class(monkeypatch):
    with pytest.raises(StartupError, match="kv_transfer_config: it needs a server"):
        LLM("m", kv_transfer_config={})
    monkeypatch.setattr(transfer, "find_spec", lambda name: None)
    with pytest.raises(StartupError, match=r"pip install '\.\[nixl\]'"):
        TransferOptions().require_library()


def test_ucx_stays_on_loopback_unless_the_side_channel_is_opened(tmp_path):
    assert loopback_environment({"HOME": str(tmp_path)})["UCX_NET_DEVICES"] == "lo"
    assert "UCX_NET_DEVICES" not in loopback_environment({"HOME": str(tmp_path), HOST_VARIABLE: "192.0.2.1"})


def test_another_protocol_version_is_named():
    sent = []
    broker = TransferRole(
        cast_for((1, 1, False), 64, 1, (), "full", True).config,
        RoleContext(ActorId(TRANSFER), lambda _, each: sent.append(each), StatusBoard()),
    )
    broker.start(Epoch(1, 9))
    broker.deliver(PeerMessage(1, LeaseRequest(VERSION + 1, "theirs", "read"), "reader"))
    assert (sent[0].body.version, sent[0].body.refusal) == (VERSION, "the protocol version differs")
    broker.deliver(KeepLease(1, "a", SOURCE, b""))
    broker.deliver(PeerMessage(1, LeaseReply(VERSION + 1, "a", "renew")))
    assert sent[2].failure == f"the protocol version is {VERSION} here and {VERSION + 1} there"


def new_channel():
    return SideChannel(zmq.Context.instance().socket(zmq.PULL))


def next_from(channel):
    end_s = time.monotonic() + 20
    while not (messages := channel.receive(1, 0.1)):
        assert time.monotonic() < end_s
    return messages[0]


def test_the_side_channel_answers_only_under_its_key_and_skips_junk(monkeypatch):
    monkeypatch.setenv(PORT_VARIABLE, str(free_port()))
    worker, reader, ask = new_channel(), new_channel(), LeaseRequest(VERSION, "a", "renew")
    source = worker.listen("127.0.0.1", 0)
    for wrong in (replace(source, engine_id="ab" * 32), replace(source, port=free_port())):
        reader.send(wrong.peer, ask)
        assert next_from(reader) == PeerGone(1, wrong.peer)
    reader._connection_to(source.peer).socket.send(b"\xc1 junk")
    reader.send(source.peer, ask)
    letter = next_from(worker)
    assert letter.body == ask
    worker.send(letter.sender, answer := LeaseReply(VERSION, "a", "renew"))
    assert next_from(reader).body == answer
    with pytest.raises(StartupError, match=f"cannot listen.*{PORT_VARIABLE}"):
        new_channel().listen("127.0.0.1", 0)


def test_a_dropped_side_channel_leaves_other_sockets_working(monkeypatch):
    monkeypatch.setattr(zmq.Context, "instance", cache(zmq.Context))
    worker, ask = new_channel(), LeaseRequest(VERSION, "a", "renew")
    source = worker.listen("127.0.0.1", 0)
    for _ in range(200):
        # Each replaces the last, and that one's peer goes too.
        reader, other = new_channel(), new_channel()
        reader.send(other.listen("127.0.0.1", 0).peer, ask)
        reader.send(source.peer, ask)
        assert next_from(other).body == next_from(worker).body == ask


def test_without_a_given_port_replicas_can_share_a_host():
    channels = [new_channel(), new_channel()]
    assert len({channel.listen("127.0.0.1", 0).port for channel in channels}) == 2
