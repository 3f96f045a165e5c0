"""Pipeline stages in real processes, against one rank."""

import pytest
from transformers import AutoTokenizer

from outrider.engine import LLM, SamplingParams
from tests.model.test_real_weights import GRANITE, QUESTIONS, SMALL
from tests.parallel.test_pipeline import saved  # noqa: F401
from tests.support.captures import assert_same_records, capturing
from tests.support.drills import LONG_CONTEXT, batch_of, complete, drill, drilled_options, inject
from tests.support.engines import generate_counted, make_llm, random_prompt, tiny_options, tokens_of
from tests.support.servers import serve_run, wait_until
from tests.support.threaded import layout

pytestmark = pytest.mark.timeout(900)
SLOW = pytest.mark.slow
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ON_GPUS, UNEVEN = layout(pp=2) | {"device": "cuda"}, layout(pp=3) | {"pp_layer_partition": [2, 17, 11]}
FOUR_RANKS = layout(tp=2, pp=2), layout(dp=2, ep=True, pp=2)
LAYERS = [0, 2]


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param(layout(pp=2), id="pp2"),
        pytest.param(layout(tp=2, pp=2), marks=SLOW, id="pp2-tp2"),
        pytest.param(layout(dp=2, ep=True, pp=2), marks=SLOW, id="pp2-dp2-ep"),
        pytest.param(ON_GPUS, marks=pytest.mark.gpus, id="pp2 on GPUs"),
        pytest.param(FOUR_RANKS[0] | {"device": "cuda"}, marks=pytest.mark.gpus, id="pp2-tp2 on GPUs"),
        pytest.param(FOUR_RANKS[1] | {"device": "cuda"}, marks=pytest.mark.gpus, id="pp2-dp2-ep on GPUs"),
    ],
)
def test_mtp_is_accepted_as_on_one_rank_and_streams_outlive_either_stage(trained, tmp_path, sizes):
    one_rank, batch, long = make_llm(trained[0], "mtp", **LONG_CONTEXT), batch_of(8, 30), batch_of(6, 150)
    batch[0][3] = random_prompt(300)
    (results, alone), expected = generate_counted(one_rank, *batch), tokens_of(one_rank.generate(*long))
    last = sizes["tensor_parallel_size"]
    with serve_run(trained[0], tiny_options("mtp", **sizes, **drilled_options(tmp_path, 8)), tmp_path) as server:
        assert complete(server, *batch) == tokens_of(results)
        assert server.metrics()["accepted_tokens"] == alone["accepted_tokens"] > 0
        refusal = server.http.post("/debug/faults", json={"kind": "stall", "rank": 0, "draft_pass": 1})
        assert refusal.status_code == 400 and "not on the last stage" in refusal.text

        report, *_ = drill(server, long, expected, lambda: inject(server, kind="stall", rank=0))
        assert report["summary"].startswith("rank 0 (stage 0) stalled in the forward pass")
        assert report["recovery"]["replaced"] == ["rank 0"]
        report, *_ = drill(server, long, expected, lambda: inject(server, kind="die", rank=last, draft_pass=2))
        # The report says where the device was, and a GPU is behind its host.
        assert report["summary"].startswith(
            f"rank {last} (stage 1) died" + " in draft pass 2" * ("device" not in sizes)
        )
        assert report["recovery"]["replaced"] == [f"rank {last}"]


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=SLOW), pytest.param("cuda", marks=pytest.mark.gpus)])
def test_a_soak_at_an_adaptive_depth(trained, tmp_path, device):
    options = drilled_options(tmp_path, 8) | layout(pp=2) | {"device": device}
    adapts = {"enable_adaptive_verification": True}
    with serve_run(trained[0], tiny_options("mtp", 3, adapts, **options), tmp_path) as server:
        server.soak("--duration 90 --round-seconds 10 --concurrency 12 --max-tokens 48")
        assert server.metrics()["rebuilds"] > 0


@SLOW
def test_streams_outlive_the_draft_actor(tiny, tmp_path):
    batch = batch_of(6, 150)
    expected = tokens_of(make_llm(tiny, **LONG_CONTEXT).generate(*batch))
    with serve_run(tiny, tiny_options("ngram", **layout(pp=2), **drilled_options(tmp_path, 8)), tmp_path) as server:
        report, *_ = drill(server, batch, expected, server.actor("Draft0").kill)
        assert report["recovery"]["replaced"] == ["the draft actor"]


def assert_serves_as_one_rank(model, drafter, batch, sizes, folder):
    options = {"num_gpu_blocks_override": 64}
    results, alone = generate_counted(make_llm(model, drafter, **options, **capturing(folder / "one", LAYERS)), *batch)
    options |= sizes | capturing(folder / "stages", LAYERS)
    with serve_run(model, tiny_options(drafter, **options), folder) as server:
        assert complete(server, *batch) == tokens_of(results)
        assert server.metrics()["accepted_tokens"] == alone["accepted_tokens"] > 0
        wait_until(lambda: server.metrics()["capture_records/saved"] == len(results), 30, "the records")
        assert (server.metrics()["graph_steps"] > 0) == (sizes.get("device") == "cuda")
    assert_same_records(folder / "stages", folder / "one")


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        *(
            pytest.param(SMALL, each, marks=SLOW)
            for each in (layout(pp=2), UNEVEN, layout(3, pp=2), layout(1, 2, pp=2))
        ),
        pytest.param(LARGE, layout(tp=2, pp=2), marks=SLOW),
        *(
            pytest.param(GRANITE, each, marks=SLOW)
            for each in (layout(pp=2), layout(pp=3) | {"pp_layer_partition": [2, 13, 9]}, *FOUR_RANKS)
        ),
        *(pytest.param(each, ON_GPUS, marks=pytest.mark.gpus) for each in (SMALL, GRANITE)),
    ],
    ids=lambda value: value.split("/")[1] if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_real_weights(model, sizes, tmp_path):
    """The small SmolLM2 has nine heads, so TP 2 takes the large one. Neither has experts."""
    tokenizer, chats = AutoTokenizer.from_pretrained(model), [[{"role": "user", "content": each}] for each in QUESTIONS]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    batch = (prompts, [SamplingParams(temperature=0, max_tokens=40), SamplingParams(seed=1, max_tokens=40)])
    assert_serves_as_one_rank(model, "ngram", batch, sizes, tmp_path)


@pytest.mark.parametrize("name", ["deepseek-mtp", "nemotron"])
@pytest.mark.parametrize(
    "sizes",
    [pytest.param(layout(pp=2), marks=SLOW), pytest.param(ON_GPUS, marks=pytest.mark.gpus)],
    ids=["CPU", "GPUs"],
)
def test_tiny_models_with_mtp(saved, name, sizes, tmp_path):  # noqa: F811
    assert_serves_as_one_rank(saved(name), "mtp", batch_of(6, 30), sizes, tmp_path)


@SLOW
def test_offline(tiny, tiny_draft):
    batch = batch_of(4, 20)
    llm = LLM(tiny, **tiny_options(tiny_draft, **layout(pp=2)))
    assert tokens_of(llm.generate(*batch)) == tokens_of(make_llm(tiny).generate(*batch))
