"""The hashes under which a request's blocks are cached."""

import struct
from hashlib import sha256

import pytest

from outrider.engine.requests.types import Request, Sampling
from outrider.engine.scheduling.kv_cache.block_pool import BlockPool
from outrider.engine.scheduling.sequence import Sequence


def sequence_of(num_blocks):
    return Sequence(Request("a", list(range(4 * num_blocks + 3)), 10**6, Sampling(0)), 4, False, "", "salt")


@pytest.mark.parametrize("counts", [[0, 1, 200], [64, 65, 63], [200, 130, 5]])
def test_they_form_one_chain_in_whatever_steps_they_are_asked_for(counts):
    chain = [sha256(b"\0salt").digest()]
    for first in range(0, 800, 4):
        chain.append(sha256(chain[-1] + struct.pack("4i", *range(first, first + 4))).digest())
    sequence = sequence_of(200)
    assert [list(sequence.hashes(count)) for count in counts] == [chain[1 : 1 + count] for count in counts]


def test_a_lookup_hashes_little_beyond_its_first_miss():
    pool, sequence = BlockPool(100), sequence_of(2000)
    for block, digest in zip(blocks := pool.allocate(100), sequence_of(100).hashes(100), strict=True):
        pool.cache_block(block, digest)
    assert pool.find_prefix(sequence.hashes(2000)) == blocks
    assert len(sequence.hash_blocks(0)) == 128
