"""Scrapes share collections of the metrics, on a fake clock."""

import asyncio

import pytest

from outrider.deploy.api.scrapes import ScrapeCache
from tests.simulation.loop import VirtualLoop


class Scraped:
    def __init__(self, collection_s):
        self.collection_s, self.num_changes, self.num_collections, self.error = collection_s, 0, 0, None
        self.cache = ScrapeCache(self.collect, lambda: self.num_changes, asyncio.get_running_loop().time)

    async def collect(self):
        seen, self.num_collections = self.num_changes, self.num_collections + 1
        await asyncio.sleep(self.collection_s)
        if self.error:
            raise self.error
        return str(seen)


def run(scenario):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(scenario())


@pytest.mark.parametrize(("collection_s", "max_per_s"), [(0.01, 5), (0.2, 1.5)])
def test_scrapes_every_50_ms_under_load_cost_a_few_collections_a_second(collection_s, max_per_s):
    async def scenario():
        server, scrapes = Scraped(collection_s), []
        for number in range(2000):
            server.num_changes = number
            scrapes.append(asyncio.create_task(server.cache.text()))
            await asyncio.sleep(0.05)
        assert server.num_collections <= 50 + 100 * max_per_s
        lags_s = [0.05 * (number - int(text)) for number, text in enumerate(await asyncio.gather(*scrapes))]
        assert max(lags_s) <= max(0.25, 10 * collection_s) + collection_s + 0.01

    run(scenario)


def test_a_scrape_after_a_reply_counts_it_even_if_a_collection_was_under_way():
    async def scenario():
        server = Scraped(0.01)
        earlier = asyncio.create_task(server.cache.text())
        await asyncio.sleep(0.005)
        for server.num_changes in range(1, 20):
            assert await server.cache.text() == str(server.num_changes)
        assert await earlier == "0"

    run(scenario)


def test_a_failure_is_not_kept_and_a_scraper_that_leaves_spoils_nothing():
    async def scenario():
        server = Scraped(1)
        server.error = OSError()
        with pytest.raises(OSError):
            await server.cache.text()
        server.error = None
        leaving, staying = (asyncio.create_task(server.cache.text()) for _ in range(2))
        await asyncio.sleep(0.5)
        leaving.cancel()
        assert (await staying, server.num_collections) == ("0", 2)

    run(scenario)
