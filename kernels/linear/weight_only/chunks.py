"""Device functions that turn a chunk of a `WeightOnlyMatrix` into 16-bit weights, in a tensor core's operand order.

They work on pairs: two 16-bit floats in a uint32. Left to itself, the compiler pairs other values, and then spends a
third of its instructions on sorting them.
"""

import triton
import triton.language as tl

from .matrix import CHUNK, FP4_SIGN_BITS, SYMMETRIC_ZERO_POINT

_CHUNK, _SYMMETRIC_ZERO_POINT = tl.constexpr(CHUNK), tl.constexpr(SYMMETRIC_ZERO_POINT)
# Multiplies 16 bits into both halves of a pair.
_TWICE = tl.constexpr(0x10001)
_SIGNS = tl.constexpr(0x80008000)


@triton.constexpr_function
def words_in_row(width: int, encoding: str) -> int:
    return -(-width // CHUNK) * (32 if encoding == "fp8" else 16)


@triton.constexpr_function
def scale_words_in_row(width: int, group_size: int, scale_bits: int) -> int:
    return -(-width // CHUNK) * (CHUNK // group_size * scale_bits // 32)


@triton.constexpr_function
def _powers_of_two(exponent: int, dtype: tl.dtype) -> int:
    """A pair of them."""
    return ((dtype.exponent_bias + exponent) << dtype.fp_mantissa_width) * _TWICE.value


@triton.constexpr_function
def _sign_shift(plane: int) -> int:
    return 15 - FP4_SIGN_BITS[plane]


@triton.jit
def _low_half(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return pairs.to(tl.uint16).to(DTYPE, bitcast=True)


@triton.jit
def widened(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The low halves in float32. The interpreter's own conversion loses bfloat16's subnormals."""
    return _low_half(pairs, DTYPE).to(tl.float32) if DTYPE.is_fp16() else (pairs << 16).to(tl.float32, bitcast=True)


@triton.jit
def _bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.uint16, bitcast=True).to(tl.uint32)


@triton.jit
def _constant(BITS: tl.constexpr) -> tl.tensor:
    return tl.full([], BITS, tl.uint32)


@triton.jit
def masked_onto(bits: tl.tensor, MASK: tl.constexpr, rest: tl.tensor) -> tl.tensor:
    """`bits & MASK | rest` as one instruction, where the compiler takes two. The interpreter runs no PTX."""
    if tl.target_info.is_cuda():
        operands = [bits, _constant(MASK), rest]
        result = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.uint32, True, 1)
    else:
        result = bits & MASK | rest
    return result


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Of pairs. Ampere has no other arithmetic in bfloat16."""
    if tl.target_info.is_cuda():
        PTX: tl.constexpr = "fma.rn.f16x2 $0, $1, $2, $3;" if DTYPE.is_fp16() else "fma.rn.bf16x2 $0, $1, $2, $3;"
        result = tl.inline_asm_elementwise(PTX, "=r,r,r,r", [a, b, c], tl.uint32, True, 1)
    else:
        result = _constant(0)
        for shift in tl.static_range(0, 32, 16):
            product = widened(a >> shift, DTYPE) * widened(b >> shift, DTYPE)
            result |= _bits((product + widened(c >> shift, DTYPE)).to(DTYPE)) << shift
    return result


@triton.jit
def _times(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return _fma(a, b, _constant(_SIGNS), DTYPE)


@triton.jit
def _e2m1(words: tl.tensor, PLANE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Pairs of a plane's codes as the lowest exponents of the wider float. Their scale corrects the bias."""
    LOWEST: tl.constexpr = DTYPE.fp_mantissa_width - 1
    MAGNITUDES: tl.constexpr = (7 << LOWEST) * _TWICE
    SHIFT: tl.constexpr = LOWEST - 3 * PLANE
    moved = words << SHIFT if SHIFT >= 0 else words >> -SHIFT
    if _sign_shift(PLANE) == SHIFT:
        pairs = moved & _constant(MAGNITUDES | _SIGNS)
    else:
        pairs = masked_onto(moved, MAGNITUDES, words << _sign_shift(PLANE) & _SIGNS)
    return pairs


@triton.jit
def _e4m3(words: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    """As pairs of float16, without the FP8 type, which Ampere lacks. A product corrects the bias."""
    top = words << 8 * (1 - PLANE)
    pairs = masked_onto(top >> 1, 0x3F80 * _TWICE, top & _SIGNS)
    return _times(pairs, _constant(_powers_of_two(8, tl.float16)), tl.float16)


@triton.jit
def zero_points_in(scale_bits: tl.tensor, SCALE_BITS: tl.constexpr) -> tl.tensor:
    return scale_bits >> 16 if SCALE_BITS == 32 else _constant(_SYMMETRIC_ZERO_POINT)


@triton.jit
def load_scale(scales: tl.tensor, GROUP: tl.constexpr, OUTPUTS: tl.constexpr, SCALE_BITS: tl.constexpr) -> tl.tensor:
    """A group's scale in the low bits, from pointers to the first scales of its chunk."""
    word = tl.load(scales + GROUP * SCALE_BITS // 32 * OUTPUTS).to(tl.uint32, bitcast=True)
    return word >> (GROUP * SCALE_BITS % 32)


@triton.jit
def _scaled(
    words: tl.tensor,
    scales: tl.tensor,
    PLANE: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DTYPE: tl.constexpr,
    ENCODING: tl.constexpr,
    SCALE_BITS: tl.constexpr,
) -> tl.tensor:
    """[outputs, words] to [outputs, 2 * words]: one plane of theirs, which lies within one group."""
    bits = load_scale(scales, GROUP, OUTPUTS, SCALE_BITS)
    if ENCODING == "int4":
        # At this power of two a float's last bit is worth 1, so a code in its low bits is added to it.
        base = _constant(_powers_of_two(DTYPE.fp_mantissa_width, DTYPE))
        offsets = zero_points_in(bits, SCALE_BITS) * _TWICE | base | _SIGNS
        codes = masked_onto(words >> 4 * PLANE, 0xF * _TWICE, base)
        pairs = _times(
            _fma(codes, _constant(_powers_of_two(0, DTYPE)), offsets, DTYPE), (bits & 0xFFFF) * _TWICE, DTYPE
        )
    elif ENCODING == "fp8":
        pairs = _e4m3(words, PLANE)
    else:
        # bfloat16's wider bias shrinks the code and the scale alike, so the scale makes up for both.
        OFFSET: tl.constexpr = 2 * (DTYPE.exponent_bias - 15) << DTYPE.fp_mantissa_width
        scale = (bits & 0xFF) * (_TWICE << DTYPE.fp_mantissa_width - 3) + _constant(OFFSET * _TWICE)
        pairs = _times(_e2m1(words, PLANE, DTYPE), scale, DTYPE)
    if ENCODING == "fp8":
        values = tl.interleave(_low_half(pairs, tl.float16), _low_half(pairs >> 16, tl.float16))
        weights = (values.to(tl.float32) * bits.to(tl.float32, bitcast=True)).to(DTYPE)
    else:
        weights = tl.interleave(_low_half(pairs, DTYPE), _low_half(pairs >> 16, DTYPE))
    return weights


@triton.jit
def _side_by_side(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit
def _load_words(words: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.load(words + tl.arange(0, COUNT)[None, :]).to(tl.uint32, bitcast=True)


@triton.jit
def load_chunk(
    words: tl.tensor,
    scales: tl.tensor,
    chunk: tl.tensor,
    OUTPUTS: tl.constexpr,
    DTYPE: tl.constexpr,
    ENCODING: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_BITS: tl.constexpr,
) -> tl.tensor:
    """[outputs, CHUNK], from [outputs, 1] pointers to their first words and scales. The output scales are left out."""
    WORDS: tl.constexpr = words_in_row(_CHUNK, ENCODING)
    words += chunk * WORDS
    scales += chunk * scale_words_in_row(_CHUNK, GROUP_SIZE, SCALE_BITS) * OUTPUTS
    if ENCODING == "nvfp4":
        # Each half of a plane is a group. With a choice between their scales, the tile would go through shared memory.
        left, right = _load_words(words, WORDS // 2), _load_words(words + WORDS // 2, WORDS // 2)
        planes = [
            _side_by_side(
                _scaled(left, scales, plane, 2 * plane, OUTPUTS, DTYPE, ENCODING, SCALE_BITS),
                _scaled(right, scales, plane, 2 * plane + 1, OUTPUTS, DTYPE, ENCODING, SCALE_BITS),
            )
            for plane in (0, 1, 2, 3)
        ]
    else:
        codes = _load_words(words, WORDS)
        planes = [
            _scaled(codes, scales, plane, plane * 2 * WORDS // GROUP_SIZE, OUTPUTS, DTYPE, ENCODING, SCALE_BITS)
            for plane in ((0, 1) if ENCODING == "fp8" else (0, 1, 2, 3))
        ]
    weights = _side_by_side(planes[0], planes[1])
    if ENCODING != "fp8":
        weights = _side_by_side(weights, _side_by_side(planes[2], planes[3]))
    return weights
