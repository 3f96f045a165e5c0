"""Bundles, devices and the choice of a request's group."""

from pathlib import Path

import pytest
import yaml

from outrider.actors.placement import assign_devices, bundle_of, hears_other_hosts, resource_bundles
from outrider.engine.config.options import parse_options
from outrider.engine.config.parallel import DRAFT, SCHEDULER, TARGET, ActorId
from outrider.engine.requests.routing import Prefix, Router
from outrider.engine.requests.types import Request, Sampling
from outrider.models.errors import StartupError

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.mark.parametrize(
    ("name", "gpus"),
    [("quickstart", [1]), ("tp", [2]), ("dp-ep-mtp", [2] * 4), ("dp-ep-laptop", [1, 1]), ("deepseek-v3", [1] * 8)],
)
def test_each_group_of_a_shipped_config_gets_a_bundle(name, gpus):
    [application] = yaml.safe_load((DEPLOY / f"{name}.yaml").read_text())["applications"]
    options = parse_options(application["args"])
    assert [bundle["GPU"] for bundle in resource_bundles(options, True)] == gpus
    assert all(list(bundle) == ["CPU"] for bundle in resource_bundles(options, False))


def test_each_stage_gets_a_bundle_and_a_groups_roles_are_beside_its_last():
    sizes = {"tensor_parallel_size": 8, "pipeline_parallel_size": 2, "data_parallel_size": 2}
    options = parse_options({"model": "m", **sizes})
    layout = options.layout
    assert [bundle["GPU"] for bundle in resource_bundles(options, True)] == [8] * 4
    assert [bundle_of(layout, layout.actor_id_of(rank)) for rank in range(0, 32, 8)] == [2, 0, 3, 1]
    assert bundle_of(layout, ActorId(SCHEDULER, 1)) == 1
    assert [hears_other_hosts(each, ActorId(TARGET)) for each in (layout, layout._replace(pp_size=1))] == [True, False]


@pytest.mark.parametrize(
    ("sizes", "gpus"),
    [
        ({"tensor_parallel_size": 16}, [8, 8]),
        ({"tensor_parallel_size": 16, "gpus_per_host": 16}, [16]),
        ({"tensor_parallel_size": 12, "data_parallel_size": 2}, [8, 8, 4, 4]),
        ({"tensor_parallel_size": 8, "pipeline_parallel_size": 2, "gpus_per_host": 4}, [4] * 4),
    ],
)
def test_a_tp_group_that_no_host_holds_is_cut_into_bundles(sizes, gpus):
    options = parse_options({"model": "m", **sizes})
    assert [bundle["GPU"] for bundle in resource_bundles(options, True)] == gpus
    assert bundle_of(options.layout, ActorId(TARGET)) == bundle_of(options.layout, ActorId(SCHEDULER)) == 0
    assert hears_other_hosts(options.layout, ActorId(TARGET)) == (len(gpus) > 1)


def test_symmetric_memory_is_refused_across_hosts():
    with pytest.raises(StartupError, match="needs a TP group on one host"):
        parse_options({"model": "m", "tensor_parallel_size": 16, "all_reduce_backend": "symm_mem"})


def test_a_rank_sees_the_engines_gpus_on_its_host_and_uses_the_one_that_ray_gave_it():
    booked = {
        ActorId(TARGET, 0, 0): ("a", ["10"]),
        ActorId(TARGET, 0, 1): ("a", ["9"]),
        ActorId(TARGET, 1, 0): ("b", ["GPU-f2"]),
        ActorId(TARGET, 1, 1): ("b", ["GPU-0c"]),
        ActorId(TARGET, 2, 0): ("a", ["2"]),
        ActorId(TARGET, 2, 1): ("a", ["5"]),
        ActorId(DRAFT, 0): ("a", []),
        ActorId(DRAFT, 1): ("b", []),
        ActorId(SCHEDULER, 0): ("a", []),
    }
    on_a, on_b = "2,5,9,10", "GPU-0c,GPU-f2"
    expected = [(on_a, 3), (on_a, 2), (on_b, 1), (on_b, 0), (on_a, 0), (on_a, 1), (on_a, 3), (on_b, 1)]
    assert assign_devices(booked, {}) == dict(zip(list(booked)[:-1], expected, strict=True))
    assert assign_devices({actor_id: (node, []) for actor_id, (node, _) in booked.items()}, {}) == {}


def test_a_rank_that_joins_later_takes_no_running_ranks_device_index():
    gpus, booked = {}, {ActorId(TARGET, 0): ("a", ["2"]), ActorId(TARGET, 1): ("a", ["3"])}
    assert list(assign_devices(booked, gpus).values()) == [("2,3", 0), ("2,3", 1)]
    booked[ActorId(TARGET, 2)] = ("a", ["0"])
    assert list(assign_devices(booked, gpus).values()) == [("2,3,0", 0), ("2,3,0", 1), ("2,3,0", 2)]


def prefix_of(prompt, salt=""):
    return Prefix.of(Request("a", prompt, 10**6, Sampling(0), cache_salt=salt), 16)


def test_requests_spread_by_their_tokens():
    router = Router(range(2), 16, 1000)
    lengths = [2000, 10, 10, 10, 10]
    placements = [router.place(prefix_of([index] * length)) for index, length in enumerate(lengths)]
    assert [each.dp_rank for each in placements] == [0, 1, 1, 1, 1]
    router.note_output(placements[0], is_last=False)
    assert router.place(prefix_of([9])).dp_rank == 0


def test_a_prefix_draws_requests_until_its_group_is_too_busy():
    router, prefix = Router(range(2), 16, 1000), list(range(1024))
    router.note_output(router.place(prefix_of(prefix)), is_last=True)
    assert [router.place(prefix_of([*prefix, token])).dp_rank for token in range(5)] == [0, 0, 0, 0, 1]


@pytest.mark.parametrize(("salt", "num_blocks", "dp_rank"), [("", 100, 0), ("other", 100, 1), ("", 0, 1)])
def test_only_a_prefix_that_can_be_cached_counts(salt, num_blocks, dp_rank):
    router, prefix = Router(range(2), 16, num_blocks), list(range(100))
    router.note_output(router.place(prefix_of(prefix)), is_last=True)
    assert router.place(prefix_of(prefix, salt)).dp_rank == dp_rank


def test_a_blocks_hash_stands_for_all_the_tokens_up_to_its_end():
    one, two, three = ([token] * 16 for token in range(3))
    prompts = [one + two + three, two + one + three, one + one + three, two + two + three]
    assert len({prefix_of([*prompt, 9]).block_hashes[2] for prompt in prompts}) == 4
    # The last token is always computed, so its block cannot be a hit.
    assert prefix_of(prompts[0]).block_hashes == prefix_of([*prompts[0], 9]).block_hashes[:2]
