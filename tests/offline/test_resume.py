"""What a request that is resumed, or relayed to a prefill engine, keeps and counts."""

from msgspec.structs import replace

from outrider.actors.client.prefill_decode import _for_prefill
from outrider.engine import SamplingParams
from outrider.engine.config.parallel import SCHEDULER, ActorId
from outrider.engine.supervision.crashes import OUTPUTS_TO_CLEAR
from tests.support.engines import make_llm, read_metrics

ONCE = (
    "prompt_tokens",
    "prefix_cache_queries",
    "time_to_first_token_seconds_count",
    "request_queue_time_seconds_count",
)


def request_for(llm, **fields):
    return llm._factory.make([5, 6, 7], SamplingParams(ignore_eos=True, max_tokens=9, **fields), 16)[0]


def test_a_resumed_request_is_counted_once(tiny):
    llm = make_llm(tiny)
    for request in (request_for(llm), replace(request_for(llm), resume_output_ids=[8, 9])):
        llm._engine.submit(request)
        outputs = []
        while llm._engine.is_busy:
            outputs += llm._engine.advance()
        assert [each.offset for each in outputs] == list(range(len(request.resume_output_ids), 9))
        counts = read_metrics(llm._engine.metrics())
        assert [counts[name] for name in ONCE] == [3, 3, 1, 1]
    assert counts["generation_tokens"] == 9 + 7


def test_the_board_shows_who_has_advanced_since_it_was_resumed(tiny):
    llm = make_llm(tiny)
    request, scheduler = replace(request_for(llm), resume_output_ids=[8] * 3), llm._engine.roles[ActorId(SCHEDULER)]
    llm._engine.submit(request)
    shown = {}
    while llm._engine.is_busy:
        llm._engine.advance()
        if sequence := scheduler._running.get(request.request_id):
            shown[len(sequence.token_ids) - 6] = scheduler.board.read().advancing_ids
    assert shown == {count: request.request_id * (count >= OUTPUTS_TO_CLEAR) for count in range(6)}


def test_prefill_gets_the_priority(tiny):
    assert _for_prefill(request_for(make_llm(tiny, scheduling_policy="priority"), priority=-4)).priority == -4
