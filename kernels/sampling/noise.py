"""The sampling noise: one standard exponential for each (seed, position, token).

Users store seeds, so this function is frozen, for every device and vocabulary size.

Tokens are grouped into lanes of 128. Token v has lane (v div 131072) * 1024 + v mod 1024, and offset (v div 1024) mod
128 in it. Philox-4x32-10 is keyed by the seed. Counter (position, lane, 0, 0) gives the smallest of the lane's 128
exponentials (word 0) and the offset that holds it (word 1). Every other token adds its own exponential to that minimum,
from word 0 of counter (position, v, 1, 0).

The values are independent, yet one number bounds a whole lane, so sampling reads few lanes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

GROUP_LANES = tl.constexpr(1024)
LANE_SIZE = tl.constexpr(128)
_LANES: int = GROUP_LANES.value
_LANE_SIZE: int = LANE_SIZE.value
GROUP_TOKENS = _LANES * _LANE_SIZE
_WORD = 0xFFFFFFFF


def _philox_torch(seed: int, position: int, index: Tensor, stream: int) -> tuple[Tensor, Tensor]:
    key_low, key_high = seed & _WORD, (seed >> 32) & _WORD
    c0, c1, c2, c3 = (torch.full_like(index, position), index, torch.full_like(index, stream), torch.zeros_like(index))
    for _ in range(10):
        # These products wrap in int64, which keeps all 64 bits.
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1 = ((second >> 32) ^ c1 ^ key_low) & _WORD, second
        c2, c3 = ((first >> 32) ^ c3 ^ key_high) & _WORD, first
        key_low, key_high = (key_low + 0x9E3779B9) & _WORD, (key_high + 0xBB67AE85) & _WORD
    return c0, c1 & _WORD


def _exponential_torch(word: Tensor) -> Tensor:
    return -torch.log1p(-((word.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24))


def stream_noise_torch(seed: int, position: int, indices: Tensor, stream: int) -> Tensor:
    """Exponentials that are independent of the tokens' noise, for streams from 2 up."""
    return _exponential_torch(_philox_torch(seed, position, indices, stream)[0])


class RowNoise:
    """The torch twin: the noise of one seed and position."""

    def __init__(self, seed: int, position: int, vocab_size: int, device: torch.device) -> None:
        self._key = (seed, position)
        lanes = torch.arange(-(-vocab_size // GROUP_TOKENS) * _LANES, device=device)
        size_word, holder_word = _philox_torch(seed, position, lanes, 0)
        self.lane_minimum = _exponential_torch(size_word) / _LANE_SIZE
        self.holders = lanes // _LANES * GROUP_TOKENS + holder_word % _LANE_SIZE * _LANES + lanes % _LANES

    @staticmethod
    def lanes_of(tokens: Tensor) -> Tensor:
        return tokens // GROUP_TOKENS * _LANES + tokens % _LANES

    def of(self, tokens: Tensor) -> Tensor:
        lanes = self.lanes_of(tokens)
        own = _exponential_torch(_philox_torch(*self._key, tokens, 1)[0])
        return self.lane_minimum[lanes] + own * (tokens != self.holders[lanes])


@triton.jit
def _words(seed: tl.tensor, position: tl.tensor, index: tl.tensor, STREAM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    zero = index * 0
    first, second, _, _ = tl.philox(seed, zero + position, index, zero + STREAM, zero)
    return first, second


@triton.jit
def _exponential(word: tl.tensor) -> tl.tensor:
    u = tl.minimum((word.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.9999999403953552)
    # Small values decide the argmax, and 1 - u would round them away.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return tl.where(u < 0.0625, series, -tl.log(1 - u))


@triton.jit
def stream_noise(seed: tl.tensor, position: tl.tensor, indices: tl.tensor, STREAM: tl.constexpr) -> tl.tensor:
    word, _ = _words(seed, position, indices, STREAM)
    return _exponential(word)


@triton.jit
def lane_token(lane: tl.tensor, lane_offset: tl.tensor) -> tl.tensor:
    return (lane // GROUP_LANES * LANE_SIZE + lane_offset) * GROUP_LANES + lane % GROUP_LANES


@triton.jit
def lane_noise(seed: tl.tensor, position: tl.tensor, lane: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The smallest noise in each lane, and the token that holds it."""
    size_word, holder_word = _words(seed, position, lane, 0)
    return _exponential(size_word) / LANE_SIZE, lane_token(lane, (holder_word % LANE_SIZE).to(tl.int32))


@triton.jit
def own_noise(seed: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    """What a token adds to its lane's smallest noise, unless it holds that."""
    return stream_noise(seed, position, token, 1)


@triton.jit
def token_noise(seed: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    lane = token // (GROUP_LANES * LANE_SIZE) * GROUP_LANES + token % GROUP_LANES
    minimum, holder = lane_noise(seed, position, lane)
    return minimum + tl.where(token == holder, 0.0, own_noise(seed, position, token))
