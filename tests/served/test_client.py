"""The ingress's link, against a scripted engine."""

import asyncio
import gc
from contextlib import aclosing

import pytest
from msgspec.structs import replace

from outrider.actors.channel import Address, Inbox, Outbox
from outrider.actors.client import engine_client as client_module
from outrider.actors.client import streams
from outrider.actors.client.endpoint import Endpoint, EngineDown
from outrider.actors.client.engine_client import EngineClient
from outrider.engine.messages import Abort, Heartbeat, Outputs
from outrider.engine.requests.types import DraftCounts, Origin, Output, PositionLogprobs, Request, Sampling
from outrider.engine.supervision.crashes import BisectionState

REQUEST = Request("a", [1], 9, Sampling(0))


class ScriptedEngine:
    """Lives on another node, so everything crosses TCP."""

    def __init__(self, folder):
        self.inbox, self.outbox, self.epoch = Inbox(folder / "engine"), Outbox(), 1
        self.address = Address("another node", "ipc:///unreachable", self.inbox.open_to_network("127.0.0.1"))
        self.bisection, self.is_ready, self.awaits_bisection = BisectionState(), True, False
        self.others, self.is_listed, self.is_draining, self.mail = [], True, False, []

    async def locate(self, known_versions, trials):
        await asyncio.sleep(0.01)
        self.awaits_bisection = bool(trials)
        if self.epoch is None:
            raise EngineDown("down")
        own = Endpoint(
            0, "first", self.is_ready, self.epoch, [self.address], 9, self.bisection, is_draining=self.is_draining
        )
        return ([own] if self.is_listed else []) + self.others

    async def next_message(self):
        while not self.has_mail():
            await asyncio.sleep(0.01)
        return self.mail.pop(0)

    def has_mail(self):
        self.mail += [each for each in self.inbox.receive() if not isinstance(each, Heartbeat)]
        return bool(self.mail)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(client_module, "_RETRY_PERIOD_S", 0.01)

    async def connected(scenario, is_paced):
        engine = ScriptedEngine(tmp_path)
        client = engine.client = EngineClient(engine.locate, 16, "this node", "127.0.0.1")
        await client.start()
        async with asyncio.timeout(20), aclosing(client.generate([REQUEST], is_paced=is_paced)) as stream:
            first = asyncio.ensure_future(anext(stream))
            reply_to = (await engine.next_message()).reply_to

            def say(epoch, *tokens, name="a", **fields):
                """The tokens of the output are 5, 6, 7 and so on."""
                outputs = [Output(name, [token], str(token), offset=token - 5, **fields) for token in tokens]
                engine.outbox.send(reply_to, Outputs(epoch, outputs))

            say(1, 5)
            assert await first == [(0, Output("a", [5], "5", origin=Origin("first", 0)))]
            await scenario(engine, stream, say)
        client.close()

    return lambda scenario, is_paced=False: asyncio.run(connected(scenario, is_paced))


def test_waiting_outputs_merge_and_a_new_epoch_resumes_them(run):
    async def scenario(engine, stream, say):
        say(1, 6, 7)
        assert await anext(stream) == [(0, Output("a", [6, 7], "67", offset=1))]
        engine.epoch = 2
        resumed = await engine.next_message()
        assert (resumed.epoch, resumed.request.resume_output_ids) == (2, [5, 6, 7])
        say(1, 0)
        say(2, 8)
        assert await anext(stream) == [(0, Output("a", [8], "8", origin=Origin("first", 0), offset=3))]
        for engine.epoch in range(3, 3 + 24):
            await engine.next_message()
        engine.epoch += 1
        with pytest.raises(EngineDown, match="failed 24 times"):
            await anext(stream)

    run(scenario)


def test_pacing_holds_back_neither_the_first_output_nor_the_last(run, monkeypatch):
    held = []
    monkeypatch.setattr(client_module.Pacer, "set_in_turn", lambda _, event: held.append(event))

    async def scenario(engine, stream, say):
        say(1, 6)
        while not held:
            await asyncio.sleep(0.01)
        say(1, 7, finish_reason="length")
        assert await anext(stream) == [(0, Output("a", [6, 7], "67", finish_reason="length", offset=1))]
        assert len(held) == 1

    run(scenario, is_paced=True)


def test_a_suspect_waits_for_its_trial_with_signs_of_life_and_a_culprit_fails(run, monkeypatch):
    monkeypatch.setattr(client_module, "_KEEP_ALIVE_S", 0.3)

    async def scenario(engine, stream, say):
        # A rebuild that outlasts the wait for a lost engine.
        engine.is_ready = False
        await asyncio.sleep(0.05)
        with monkeypatch.context() as patched:
            patched.setattr(client_module, "_RESUME_TIMEOUT_S", 0.2)
            assert await anext(stream) == []
        engine.epoch, engine.is_ready, engine.bisection = 2, True, BisectionState(held=frozenset("a"))
        assert await anext(stream) == [] and not engine.has_mail() and not engine.awaits_bisection
        engine.bisection = BisectionState(under_test=frozenset("a"))
        assert (await engine.next_message()).request.resume_output_ids == [5]
        assert await anext(stream) == [] and engine.awaits_bisection
        engine.epoch, engine.bisection = 3, BisectionState(culprits=frozenset("a"))
        while not (news := await anext(stream)):
            pass
        assert news[0][1].finish_reason == "error"

    run(scenario)


def test_a_request_moves_to_another_replica_only_once_its_own_is_gone(run, tmp_path):
    async def scenario(engine, stream, say):
        (tmp_path / "other").mkdir()
        other = ScriptedEngine(tmp_path / "other")
        engine.others, engine.is_ready = [Endpoint(0, "second", True, 7, [other.address], 9)], False
        await asyncio.sleep(0.1)
        assert not other.has_mail()
        engine.is_listed = False
        resumed = await other.next_message()
        assert (resumed.epoch, resumed.request.resume_output_ids) == (7, [5])
        say(1, 0)
        say(7, 6, name="a~1")
        assert await anext(stream) == [(0, Output("a", [6], "6", origin=Origin("second", 0), offset=1))]

    run(scenario)


def test_a_request_stays_on_a_replica_that_drains_for_as_long_as_it_sends(run, tmp_path, monkeypatch):
    async def scenario(engine, stream, say):
        (tmp_path / "other").mkdir()
        other = ScriptedEngine(tmp_path / "other")
        monkeypatch.setattr(client_module, "_LEAVING_SILENCE_S", 60)
        engine.others, engine.is_listed = [Endpoint(0, "second", True, 7, [other.address], 9)], False
        await asyncio.sleep(0.1)
        say(1, 6)
        assert await anext(stream) == [(0, Output("a", [6], "6", offset=1))] and not other.has_mail()
        monkeypatch.setattr(client_module, "_LEAVING_SILENCE_S", 0)
        assert (await other.next_message()).request.resume_output_ids == [5, 6]
        assert isinstance(await engine.next_message(), Abort)

    run(scenario)


def test_a_draining_host_gets_no_new_request_and_its_requests_move_once_it_has_left(run, tmp_path):
    async def scenario(engine, stream, say):
        (tmp_path / "other").mkdir()
        other = ScriptedEngine(tmp_path / "other")
        engine.others, engine.is_draining = [Endpoint(0, "first", True, 7, [other.address], 9, first_dp_rank=1)], True
        await asyncio.sleep(0.1)
        waits = []
        for name in "bcd":
            waits.append(asyncio.ensure_future(anext(engine.client.generate([Request(name, [1], 9, Sampling(0))]))))
            assert (await other.next_message()).request.request_id == name
        engine.is_ready = False
        assert (await other.next_message()).request.resume_output_ids == [5]
        say(7, 6, name="a~1")
        assert await anext(stream) == [(0, Output("a", [6], "6", origin=Origin("first", 1), offset=1))]
        for each in waits:
            each.cancel()

    run(scenario)


def test_a_gap_in_the_outputs_resumes_the_request_under_a_new_id(run):
    async def scenario(engine, stream, say):
        say(1, 7, 8)
        assert await engine.next_message() == Abort(1, "a")
        resumed = (await engine.next_message()).request
        assert (resumed.request_id, resumed.resume_output_ids) == ("a~1", [5])
        say(1, 6, num_cached_tokens=1)
        say(1, 6, 7, name="a~1", num_cached_tokens=1)
        assert await anext(stream) == [(0, Output("a", [6, 7], "67", origin=Origin("first", 0), offset=1))]

    run(scenario)


def test_unread_outputs_merge_in_every_field_and_stay_unchanged():
    def make_outputs():
        scores = [PositionLogprobs(-token, 1, [], []) for token in range(4)]
        outputs = [Output("a", [n], str(n), logprobs=[scores[n]], offset=3 + n) for n in range(4)]
        changes = [
            {"prompt_logprobs": scores[:2], "origin": Origin("first", 0), "draft_counts": DraftCounts(1, 3, 2)},
            {"origin": Origin("second", 1)},
            {"draft_counts": DraftCounts(1, 2, 1, 2, 1)},
            {"finish_reason": "stop", "stop_reason": 3},
        ]
        return [replace(output, **change) for output, change in zip(outputs, changes, strict=True)]

    stream, outputs = streams.Stream(REQUEST, asyncio.Event(), None, False, True), make_outputs()
    scores, later = [each.logprobs[0] for each in outputs], {"origin": Origin("second", 1)}
    two = replace(outputs[0], token_ids=[0, 1], text="01", logprobs=scores[:2], **later)
    ending = {"draft_counts": DraftCounts(2, 5, 3, 2, 1), "finish_reason": "stop", "stop_reason": 3}
    four = replace(two, token_ids=[0, 1, 2, 3], text="0123", logprobs=scores, **ending)
    for count, expected in ((1, outputs[0]), (4, four), (2, two)):
        for output in outputs[:count]:
            stream.add(output)
        assert stream.read() == expected
    assert outputs == make_outputs()


def test_a_stalled_readers_outputs_are_merged_and_not_kept(run):
    def count_outputs():
        return sum(isinstance(each, Output) for each in gc.get_objects())

    async def scenario(engine, stream, say):
        num_before = count_outputs()
        for token in range(6, 20_006):
            say(1, token)
        while len(engine.client._streams["a"].received_ids) <= 20_000:
            await asyncio.sleep(0.01)
        assert count_outputs() <= num_before + 2
        assert (await anext(stream))[0][1].token_ids == list(range(6, 20_006))

    run(scenario)


def test_a_request_fails_when_its_channel_is_cut_though_the_engine_is_up(run, monkeypatch):
    monkeypatch.setattr(client_module, "HEARTBEAT_PERIOD_S", 0.05)

    async def scenario(engine, stream, say):
        monkeypatch.setattr(client_module, "_RESUME_TIMEOUT_S", 0.2)
        with pytest.raises(EngineDown, match="nothing came from it"):
            await anext(stream)

    run(scenario)


def test_a_request_fails_when_no_engine_comes_back(run, monkeypatch):
    async def scenario(engine, stream, say):
        monkeypatch.setattr(client_module, "_RESUME_TIMEOUT_S", 0.2)
        engine.epoch = None
        with pytest.raises(EngineDown, match="was not back"):
            await anext(stream)

    run(scenario)
