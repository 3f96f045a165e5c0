"""Device functions that turn a chunk of a `WeightOnlyMatrix` into 16-bit weights, in a tensor core's operand order.

They work on pairs: two 16-bit floats in a uint32. Left to itself, the compiler pairs other values, and then spends a
third of its instructions on sorting them.
"""

import triton
import triton.language as tl

from .matrix import CHUNK, FP4_SIGN_BITS, SYMMETRIC_ZERO_POINT, KernelLayout

_CHUNK, _SYMMETRIC_ZERO_POINT = tl.constexpr(CHUNK), tl.constexpr(SYMMETRIC_ZERO_POINT)
# Multiplies 16 bits into both halves of a pair.
_TWICE = tl.constexpr(0x10001)
_SIGNS = tl.constexpr(0x80008000)


@triton.constexpr_function
def is_multiple(size: int, step: int) -> bool:
    """The interpreter has no `%` of an int by a constexpr."""
    return size % step == 0


@triton.constexpr_function
def count_chunks(layout: KernelLayout) -> int:
    return -(-layout.width // CHUNK)


@triton.constexpr_function
def count_planes(layout: KernelLayout) -> int:
    return 2 if layout.encoding == "fp8" else 4


@triton.constexpr_function
def words_in_chunk(layout: KernelLayout) -> int:
    return 32 if layout.encoding == "fp8" else 16


@triton.constexpr_function
def scale_words_in_chunk(layout: KernelLayout) -> int:
    return CHUNK * layout.scale_bits // layout.group_size // 32


@triton.constexpr_function
def _scale_bit(place: int, layout: KernelLayout) -> int:
    return place // layout.group_size * layout.scale_bits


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
def _masked_onto(bits: tl.tensor, MASK: tl.constexpr, rest: tl.tensor) -> tl.tensor:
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
        pairs = _masked_onto(moved, MAGNITUDES, words << _sign_shift(PLANE) & _SIGNS)
    return pairs


@triton.jit
def _e4m3(words: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    """As pairs of float16, without the FP8 type, which Ampere lacks. A product corrects the bias."""
    top = words << 8 * (1 - PLANE)
    pairs = _masked_onto(top >> 1, 0x3F80 * _TWICE, top & _SIGNS)
    return _times(pairs, _constant(_powers_of_two(8, tl.float16)), tl.float16)


@triton.jit
def zero_points_in(scale_bits: tl.tensor, SCALE_BITS: tl.constexpr) -> tl.tensor:
    return scale_bits >> 16 if SCALE_BITS == 32 else _constant(_SYMMETRIC_ZERO_POINT)


@triton.jit
def load_scales(scales: tl.tensor, columns: tl.tensor, chunk: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """A chunk's words of scales."""
    COUNT: tl.constexpr = scale_words_in_chunk(LAYOUT)
    loaded = ()
    for word in tl.static_range(COUNT):
        own = tl.load(scales + (chunk * COUNT + word) * LAYOUT.columns + columns)
        loaded += (own.to(tl.uint32, bitcast=True),)  # type: ignore[assignment]
    return loaded


@triton.jit
def scale_at(scale_words: tl.tuple, INPUT: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """That of one of a chunk's inputs, in the low bits."""
    BIT: tl.constexpr = _scale_bit(INPUT, LAYOUT)
    return scale_words[BIT // 32] >> BIT % 32


@triton.jit
def raised_int4(words: tl.tensor, PLANE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Pairs of a plane's codes, each added to the power of two at which a float's last bit is worth 1."""
    return _masked_onto(words >> 4 * PLANE, 0xF * _TWICE, _constant(_powers_of_two(DTYPE.fp_mantissa_width, DTYPE)))


@triton.jit
def unpaired(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.interleave(_low_half(pairs, DTYPE), _low_half(pairs >> 16, DTYPE))


@triton.jit
def scaled_plane(
    words: tl.tensor, bits: tl.tensor, PLANE: tl.constexpr, DTYPE: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """[outputs, words] to [outputs, 2 * words]: one plane of theirs. Its scale is in the low `bits`."""
    if LAYOUT.encoding == "int4":
        base = _constant(_powers_of_two(DTYPE.fp_mantissa_width, DTYPE))
        offsets = zero_points_in(bits, LAYOUT.scale_bits) * _TWICE | base | _SIGNS
        codes = _fma(raised_int4(words, PLANE, DTYPE), _constant(_powers_of_two(0, DTYPE)), offsets, DTYPE)
        weights = unpaired(_times(codes, (bits & 0xFFFF) * _TWICE, DTYPE), DTYPE)
    elif LAYOUT.encoding == "fp8":
        values = unpaired(_e4m3(words, PLANE), tl.float16)
        weights = (values.to(tl.float32) * bits.to(tl.float32, bitcast=True)).to(DTYPE)
    else:
        # bfloat16's wider bias shrinks the code and the scale alike, so the scale makes up for both.
        OFFSET: tl.constexpr = 2 * (DTYPE.exponent_bias - 15) << DTYPE.fp_mantissa_width
        scale = (bits & 0xFF) * (_TWICE << DTYPE.fp_mantissa_width - 3) + _constant(OFFSET * _TWICE)
        weights = unpaired(_times(_e2m1(words, PLANE, DTYPE), scale, DTYPE), DTYPE)
    return weights


@triton.jit
def as_operand(values: tl.tensor, WARPS: tl.constexpr, K_WIDTH: tl.constexpr = 4) -> tl.tensor:
    """8 values for each thread, of each tile of 8 lines, to [warps, lines, 32 inputs in an order that operands share].

    That is how Triton deals out a load and an operand, so no data moves. If it changes, the result is still right.
    A thread gets `K_WIDTH` neighbouring inputs: 4 if the other operand was unpaired, and otherwise 2.
    """
    TILES: tl.constexpr = values.numel // WARPS // 256
    parts = values.reshape(TILES, WARPS, 8, 4, 8 // K_WIDTH, K_WIDTH)
    return parts.permute(1, 0, 2, 4, 3, 5).reshape(WARPS, TILES * 8, 32)


@triton.jit
def side_by_side(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit
def load_chunk(
    words: tl.tensor, scales: tl.tensor, columns: tl.tensor, chunk: tl.tensor, LAYOUT: tl.constexpr
) -> tl.tuple:
    """The words and the scales of `columns`, which is [outputs, 1]."""
    WORDS: tl.constexpr = words_in_chunk(LAYOUT)
    # In NVFP4 each half of a plane is a group. With a choice between their scales, the tile would go through shared
    # memory, so the halves are loaded apart.
    COUNT: tl.constexpr = WORDS // 2 if LAYOUT.encoding == "nvfp4" else WORDS
    lines = words + columns.to(tl.int64) * (count_chunks(LAYOUT) * WORDS) + chunk * WORDS
    codes = ()
    for first in tl.static_range(0, WORDS, COUNT):
        codes += (tl.load(lines + first + tl.arange(0, COUNT)[None, :]).to(tl.uint32, bitcast=True),)  # type: ignore[assignment]
    return codes, load_scales(scales, columns, chunk, LAYOUT)


@triton.jit
def plane_of(loaded: tl.tuple, PLANE: tl.constexpr, DTYPE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """[outputs, a plane's inputs], without the output scales."""
    codes, scale_words = loaded
    FIRST: tl.constexpr = PLANE * 2 * words_in_chunk(LAYOUT)
    weights = scaled_plane(codes[0], scale_at(scale_words, FIRST, LAYOUT), PLANE, DTYPE, LAYOUT)
    if len(codes) == 2:
        bits = scale_at(scale_words, FIRST + LAYOUT.group_size, LAYOUT)
        weights = side_by_side(weights, scaled_plane(codes[1], bits, PLANE, DTYPE, LAYOUT))
    return weights
