"""The sampling kernels' state for each request, and for each row of logits."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from .limits import MAX_BAD_SEQUENCES, MAX_BAD_WORD_TOKENS

# Each request has a 32-bit mark for every token: two flags, its index among the logit biases in bits 2 to 12, and then
# its count in the output.
IN_PROMPT = tl.constexpr(1)
IS_STOP = tl.constexpr(2)
BIAS_SHIFT = tl.constexpr(2)
BIAS_ENTRIES = tl.constexpr(2048)
COUNT_SHIFT = tl.constexpr(13)
COUNT_MASK = tl.constexpr(2**19 - 1)
ONE_COUNT = tl.constexpr(1 << COUNT_SHIFT.value)
# The tokens in one row of `touched`: token v is bit (v div 1024) mod 32 of word v mod 1024.
LINE_TOKENS = tl.constexpr(32 * 1024)
BAD_SEQUENCES = tl.constexpr(MAX_BAD_SEQUENCES)
BAD_WORD_TOKENS = tl.constexpr(MAX_BAD_WORD_TOKENS)

# A row's kind.
DEAD = tl.constexpr(0)
PLAIN = tl.constexpr(1)
PROCESSED = tl.constexpr(2)


class Filters(NamedTuple):
    """By request index."""

    seed: Tensor  # int64, all bits count
    temperature: Tensor  # float32; 0 is greedy, with the filters off
    log_min_p: Tensor  # float32; -inf is off
    top_k: Tensor  # int32; 0 is off
    top_p: Tensor  # float32; 1 is off


class Processors(NamedTuple):
    """By request index; int32 unless noted. A request's table is stale unless its flag or count is set."""

    has_marks: Tensor
    has_biases: Tensor
    has_allowed: Tensor
    repetition_penalty: Tensor  # float32, as are the next two
    frequency_penalty: Tensor
    presence_penalty: Tensor
    first_stop_position: Tensor  # stop tokens are masked before it
    output_start: Tensor
    num_bad_words: Tensor
    thinking_budget: Tensor  # negative is none
    num_thinking: Tensor  # thinking tokens so far, or NOT_THINKING
    marks: Tensor  # [requests, vocabulary]
    touched: Tensor  # [requests, vocabulary / LINE_TOKENS, 1024]: a bit for each token with a mark
    biases: Tensor  # float32 [requests, BIAS_ENTRIES]; entry 0 holds 0
    allowed: Tensor  # [requests, vocabulary / 32]: token v is bit v mod 32 of word v div 32
    bad_words: Tensor  # [requests, BAD_SEQUENCES, BAD_WORD_TOKENS]: last token first, padded with -1


class LogitRows(NamedTuple):
    """By row of logits; int32 unless noted."""

    kinds: Tensor
    request_indices: Tensor
    positions: Tensor  # of the token that the logits came from
    forced: Tensor  # a token, or NOT_FORCED
    num_bans: Tensor
    bans: Tensor  # uint8 [rows, BAD_SEQUENCES]: the bad words that one more token would complete
    mask_indices: Tensor  # a row of `masks`, or NO_MASK
    masks: Tensor  # grammar bitmasks, laid out like `allowed`


class SamplingState(NamedTuple):
    filters: Filters
    processors: Processors
    recent: Tensor  # these two are `Progress`'s
    counted: Tensor
    rows: LogitRows
