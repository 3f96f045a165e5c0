import os
from functools import cache
from pathlib import Path

from outrider.deploy.loopback import loopback_environment

# These settings must be in place before Ray and Triton are imported.
os.environ.update(loopback_environment(os.environ))
# Ray lowers its workers' priority, so other tests would starve a server past its deadlines.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.support.interpreter import refuse_stray_addresses, round_to_fp8_as_a_gpu_does, spare_needless_work

    spare_needless_work()
    round_to_fp8_as_a_gpu_does()
    refuse_stray_addresses()

from tests.support import block_heads, checkpoints, heads

SERVED = Path(__file__).parent / "served"


class PlainRoot:
    """The checkout holds `outrider`'s `__init__.py`, which pytest would import under the folder's name."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_collect_directory(self, path, parent):
        return pytest.Dir.from_parent(parent, path=path) if path == parent.config.rootpath else None


def pytest_configure(config):
    # This file's own hooks apply only below its folder.
    config.pluginmanager.register(PlainRoot())


def is_slow_here(item):
    mark = item.get_closest_marker("slow_on_cpu")
    if mark is None or torch.cuda.is_available():
        return False
    return "when" not in mark.kwargs or mark.kwargs["when"](**item.callspec.params)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """A file's tests share fixtures, so one worker takes them. One takes all servers, and starts on them at once."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("served" if item.path.parent.name == "served" else item.path.stem))
        if item.path.is_relative_to(SERVED):
            item.add_marker(pytest.mark.integration)
        if is_slow_here(item):
            item.add_marker(pytest.mark.slow)
    yield
    items.sort(key=lambda item: item.path.parent.name != "served")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama whose next token is likely but not certain."""
    return checkpoints.save_random(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory):
    """`tiny` with noise on its weights: right often, but not always."""
    return checkpoints.save_random(tmp_path_factory.mktemp("tiny-draft"), noise=0.15)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A DeepSeek-V3 with an MTP head, and an EAGLE3 head for it. Both are right often, but not always."""
    return heads.save_trained(tmp_path_factory.mktemp("trained"), tmp_path_factory.mktemp("trained-head"))


@pytest.fixture(scope="session")
def drafter_for_trained(trained, tmp_path_factory):
    """What `make_llm` takes for a drafter of the trained model. Any other name stands for itself."""

    @cache
    def find(name):
        if name == "dspark":
            return block_heads.save_trained_dspark(tmp_path_factory.mktemp("trained-dspark"), trained[0])
        return {"model": trained[0], "eagle3": trained[1]}.get(name, name)

    return find


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    return checkpoints.save_scripted(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def scripted_with(tmp_path_factory):
    """Makes the scripted model and what `make_llm` takes for a drafter, such as `mtp` or `wrong eagle3`."""

    @cache
    def make(drafter, scripts=tuple(checkpoints.SCRIPTS)):
        target, own = (tmp_path_factory.mktemp(name) for name in ("scripted", "drafter"))
        is_wrong, kind = "wrong" in drafter, drafter.split()[-1]
        if kind == "mtp":
            return heads.save_scripted_mtp(target, scripts, is_wrong), "mtp"
        target = checkpoints.save_scripted(target, scripts)
        if kind == "plain":
            return target, None
        if kind == "ngram":
            return target, "ngram"
        if drafter == "trained dspark":
            return target, block_heads.save_trained_dspark(own, target, scripts)
        savers = {"eagle3": heads.save_scripted_eagle3, "dspark": block_heads.save_scripted_dspark}
        save_drafter = savers.get(kind, checkpoints.save_scripted)
        return target, save_drafter(own, () if is_wrong else scripts)

    return make


@pytest.fixture(scope="session")
def always_wrong(tmp_path_factory):
    return checkpoints.save_scripted(tmp_path_factory.mktemp("wrong"), scripts=[])
