"""Reading a body, on a clock that jumps ahead whenever everything waits."""

import asyncio
import selectors
from itertools import repeat

import pytest
from starlette.exceptions import HTTPException
from starlette.requests import Request

from outrider.deploy.api.server.bodies import read_body


class JumpingClock(selectors.DefaultSelector):
    now_s = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "it would wait for ever"
        self.now_s += timeout
        return []


def upload(parts, headers=()):
    """Each part is a pause in seconds and a number of bytes. Returns the body or the refusal, and the time taken."""
    waiting, clock = iter(parts), JumpingClock()

    async def receive():
        pause_s, size = next(waiting, (0, 0))
        await asyncio.sleep(pause_s)
        return {"type": "http.request", "body": b"x" * size, "more_body": size > 0}

    loop = asyncio.SelectorEventLoop(clock)
    loop.time = lambda: clock.now_s
    try:
        return loop.run_until_complete(read_body(Request({"type": "http", "headers": headers}, receive))), clock.now_s
    except HTTPException as refusal:
        return refusal, clock.now_s
    finally:
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


@pytest.mark.parametrize(
    ("parts", "ends_s"),
    [([(3600, 1)], 30), ([(1, 2**24), (3600, 1)], 31), ([(7, 1)] * 1000, 30), ([(1, 512)] * 1000, 60)],
    ids=["silent", "stalled after a fast start", "trickling", "at half the least rate"],
)
def test_a_stalled_or_trickling_upload_is_closed(parts, ends_s):
    refusal, taken_s = upload(parts)
    assert taken_s == pytest.approx(ends_s, abs=1)
    assert (refusal.status_code, refusal.headers) == (408, {"Connection": "close"})


@pytest.mark.parametrize("parts", [[(1, 1024)] * 600, [(29, 2**16)] * 20, [(0, 2**20)] * 32])
def test_a_slow_upload_that_keeps_up_is_read_whole(parts):
    assert upload(parts)[0] == b"x" * sum(size for _, size in parts)


def test_a_body_beyond_the_limit_is_refused_as_soon_as_that_shows():
    refusal, taken_s = upload([(1, 2**20)] * 33, [(b"content-length", b"%d" % (2**25 + 1))])
    assert (refusal.status_code, taken_s) == (413, 0)
    refusal, taken_s = upload(repeat((1, 2**20)))
    assert (refusal.status_code, taken_s) == (413, 33)
