"""Ray keeps an answer above 100 KiB in its object store. Hang reports and the metrics of many groups are such."""

import asyncio
import subprocess
import sys
from contextlib import suppress

import pytest
from ray import serve

from outrider.actors.client.endpoint import EngineDown
from outrider.deploy.runtime.replicas import Replicas
from tests.support.own_ray import own_ray
from tests.support.servers import ROOT


async def ask(replicas):
    with suppress(EngineDown):
        await replicas.ask_all("answer", 1, timeout_s=0.2)
    await asyncio.sleep(2)
    for _ in range(50):
        assert list(map(len, await replicas.ask_all("answer", 0))) == [300_000]


def main():
    @serve.deployment
    class Talker:
        async def answer(self, delay_s):
            await asyncio.sleep(delay_s)
            return bytes(300_000)

    with own_ray(ROOT):
        asyncio.run(ask(Replicas(serve.run(Talker.bind()), None)))


@pytest.mark.slow
def test_large_answers_prompt_and_late_leave_the_asker_alive():
    code = "from tests.served.test_large_answers import main; main()"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-3000:]
