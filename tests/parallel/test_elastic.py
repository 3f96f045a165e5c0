"""The sizes and expert maps of an elastic engine."""

import numpy as np
import pytest

from outrider.engine.config.elastic import check_dp_size, dp_sizes
from outrider.engine.config.options import parse_options
from outrider.engine.startup.resolve import resolve
from outrider.models.errors import StartupError
from outrider.models.parallel.sharding import Shard
from tests.parallel.test_pipeline import saved  # noqa: F401
from tests.support.threaded import eplb, layout

ELASTIC = layout(dp=2, ep=True) | eplb() | {"enable_elastic_ep": True}


@pytest.mark.parametrize("seed", range(20))
def test_a_resize_keeps_every_expert_and_reads_only_those_that_would_be_lost(seed):
    chance = np.random.default_rng(seed)
    count, first, num_redundant = (int(chance.integers(*each)) for each in ((8, 65), (2, 9), (0, 33)))
    shard = Shard(ep_size=first, num_redundant=num_redundant, first_ep_size=first)
    earlier, size = chance.permutation(shard.placement(count)).tolist(), len(shard.slots(count))
    for ep_size in range(-(-count // size), 2 * first + 2):
        resized = shard._replace(ep_size=ep_size)
        placement = resized.placement(count, earlier)
        assert len(placement) == size * ep_size and set(placement) == set(range(count))
        num_reads = sum(old != new for old, new in zip(earlier, placement, strict=False))
        assert num_reads == count - len(set(earlier[: len(placement)]))
        for rank in range(first, ep_size):
            assert placement[rank * size : (rank + 1) * size] == resized.first_experts(count, rank)


def test_a_size_without_room_for_the_experts_names_the_redundancy_that_makes_room(saved):  # noqa: F811
    options = {"model": saved("mixtral"), **ELASTIC, "data_parallel_size": 4}
    with pytest.raises(StartupError, match=r"2 DP groups have 2 slots for 4 experts.* at 4 or more"):
        check_dp_size(resolve(parse_options(options)), 2)
    check_dp_size(roomy := resolve(parse_options(options | eplb(num_redundant_experts=4))), 2)
    assert [list(dp_sizes(each)) for each in (resolve(parse_options(options)), roomy)] == [[4], [2, 3, 4]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_eplb": False}, "needs enable_eplb"),
        ({"data_parallel_size": 1}, "data_parallel_size of 2 or more"),
        ({"pipeline_parallel_size": 2}, "does not work with pipeline_parallel_size"),
        ({"kv_transfer_config": {}}, "does not work with kv_transfer_config"),
        ({"data_parallel_size": 3, "elastic_ep_max_dp_size": 2}, "is below data_parallel_size"),
        ({"elastic_ep_max_dp_size": 5}, "4 experts over 5 ranks"),
        ({"enable_elastic_ep": False, "elastic_ep_max_dp_size": 3}, "needs enable_elastic_ep"),
        ({"api_key": ["a", "b"], "admin_api_key": "c"}, "holds a key that api_key lacks"),
    ],
)
def test_what_cannot_work_is_refused(saved, options, message):  # noqa: F811
    with pytest.raises(StartupError, match=message):
        resolve(parse_options({"model": saved("mixtral"), **ELASTIC, **options}))
