"""cuDNN's causal attention for one sequence, whose queries are its last positions.

torch's own binding builds a new plan for every length, and cannot align the mask to the last key. Here the lengths are
data, so a layout has one plan.
"""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

logger = logging.getLogger(__name__)

# A plan's tensors are queries, keys, values and the output, their offsets, two lengths and the LSE. Ids start at 1.
_OFFSETS, _LENGTHS, _LSE = 4, 8, 10


class Layout(NamedTuple):
    """All that a plan depends on. The tuples are for queries, keys, values and the output."""

    heads: tuple[int, ...]
    dims: tuple[int, ...]
    row_strides: tuple[int, ...]
    dtype: torch.dtype
    window: int | None
    scale: float
    has_sinks: bool

    @classmethod
    def of(cls, tensors: Sequence[Tensor], window: int | None, scale: float | None, sinks: Tensor | None) -> "Layout":
        heads, dims, strides = zip(*((*each.shape[1:], each.stride(0)) for each in tensors), strict=True)
        return cls(heads, dims, strides, tensors[0].dtype, window, scale or dims[0] ** -0.5, sinks is not None)


class DenseAttention:
    """The torch twin, which also sets the interface."""

    def __init__(self, max_rows: int, max_len: int, device: torch.device) -> None:
        self.max_rows, self.max_len, self._device = min(max_rows, max_len), max_len, device

    def upload_lengths(self, num_queries: int, num_keys: int, layout: Layout) -> Tensor:
        """One table serves all layers."""
        counts = (num_queries, num_keys, num_keys, num_queries)
        offsets = [[0, count * stride] for count, stride in zip(counts, layout.row_strides, strict=True)]
        # The lengths are read as int32, from the low half.
        table = torch.tensor([*offsets, [num_queries, 0], [num_keys, 0]], pin_memory=self._device.type == "cuda")
        return table.to(self._device, non_blocking=True)

    def __call__(self, tensors: Sequence[Tensor], layout: Layout, lengths: Tensor, sinks: Tensor | None) -> None:
        """Fills the last of `tensors`. Each is [positions, heads, dims], with a position's heads together."""
        queries, keys, values, out = (each.transpose(0, 1) for each in tensors)
        num_queries, num_keys = lengths[_OFFSETS:, 0].tolist()
        mask = torch.ones(num_queries, num_keys, dtype=torch.bool, device=out.device).tril(num_keys - num_queries)
        if layout.window:
            mask = mask.triu(num_keys - num_queries - layout.window + 1)
        if sinks is not None:
            # A sink is one more position, with a key and a value of 0.
            keys, values = (pad(each, (0, 0, 0, 1)) for each in (keys, values))
            mask = torch.where(pad(mask, (0, 1)), 0.0, -torch.inf).to(out.dtype).repeat(len(sinks), 1, 1)
            mask[..., -1] = sinks[:, None]
        attend = torch.nn.functional.scaled_dot_product_attention
        out.copy_(attend(queries, keys, values, mask, scale=layout.scale, enable_gqa=True))


@triton.jit
def _leave_share_to_sinks(
    out: tl.tensor, lse: tl.tensor, sinks: tl.tensor, HEADS: tl.constexpr, MAX_ROWS: tl.constexpr, DIM: tl.constexpr
) -> None:
    """Scales a row of attention without sinks. `lse` is its log-sum-exp, [heads, rows]."""
    row, heads = tl.program_id(0), tl.minimum(tl.arange(0, triton.next_power_of_2(HEADS)), HEADS - 1)[:, None]
    dims = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    is_real = (tl.arange(0, heads.shape[0])[:, None] < HEADS) & (dims < DIM)
    share = tl.sigmoid(tl.load(lse + heads * MAX_ROWS + row) - tl.load(sinks + heads))
    places = out + (row.to(tl.int64) * HEADS + heads) * DIM + dims
    tl.store(places, (tl.load(places, is_real) * share).to(out.dtype.element_ty), is_real)


class CudnnDenseAttention(DenseAttention):
    def __init__(self, max_rows: int, max_len: int, device: torch.device) -> None:
        # Importing it loads cuDNN, which a CPU build of torch lacks.
        import cudnn

        super().__init__(max_rows, max_len, device)
        self._cudnn, self._handle = cudnn, cudnn.create_handle()
        self._plans: dict[Layout, Any] = {}

    def _plan(self, layout: Layout) -> Any:
        cudnn, types = self._cudnn, self._cudnn.data_type
        graph = cudnn.pygraph(
            io_data_type=types.BFLOAT16 if layout.dtype == torch.bfloat16 else types.HALF,
            intermediate_data_type=types.FLOAT,
            compute_data_type=types.FLOAT,
            handle=self._handle,
        )

        def integers(index: int, count: int, data_type: Any) -> Any:
            return graph.tensor([count, 1, 1, 1], [1, 1, 1, 1], data_type, uid=1 + index)

        def describe(tensor: Any, index: int) -> Any:
            rows = self.max_len if index in (1, 2) else self.max_rows
            heads, dim, stride = layout.heads[index], layout.dims[index], layout.row_strides[index]
            tensor.set_dim([1, heads, rows, dim]).set_stride([rows * stride, dim, stride, 1]).set_uid(1 + index)
            # As ragged tensors, they are neither read nor written past their lengths.
            tensor.set_ragged_offset(integers(_OFFSETS + index, 2, types.INT64))
            return tensor

        out, lse = graph.sdpa(
            *(describe(graph.tensor([1] * 4, [1] * 4), index) for index in range(3)),
            attn_scale=layout.scale,
            generate_stats=layout.has_sinks,
            use_padding_mask=True,
            seq_len_q=integers(_LENGTHS, 1, types.INT32),
            seq_len_kv=integers(_LENGTHS + 1, 1, types.INT32),
            diagonal_alignment=cudnn.diagonal_alignment.BOTTOM_RIGHT,
            diagonal_band_left_bound=layout.window,
            diagonal_band_right_bound=0,
        )
        describe(out.set_output(True), 3)
        if layout.has_sinks:
            heads, rows = layout.heads[0], self.max_rows
            lse.set_output(True).set_data_type(types.FLOAT).set_uid(1 + _LSE)
            lse.set_dim([1, heads, rows, 1]).set_stride([heads * rows, rows, 1, 1])
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        return graph

    def __call__(self, tensors: Sequence[Tensor], layout: Layout, lengths: Tensor, sinks: Tensor | None) -> None:
        if layout not in self._plans:
            self._plans[layout] = self._plan(layout)
        plan, table = self._plans[layout], lengths.data_ptr()
        addresses = [*(each.data_ptr() for each in tensors), *range(table, table + lengths.nbytes, 16)]
        if sinks is not None:
            lse = sinks.new_empty(len(sinks), self.max_rows)
            addresses.append(lse.data_ptr())
        workspace = lengths.new_empty(max(1, plan.get_workspace_size()), dtype=torch.uint8)
        self._cudnn.set_stream(self._handle, torch.cuda.current_stream().cuda_stream)
        plan.execute(dict(enumerate(addresses, 1)), workspace.data_ptr(), self._handle)
        # cuDNN's own sinks take a kernel that is several times slower.
        if sinks is not None:
            _leave_share_to_sinks[(len(out := tensors[-1]),)](out, lse, sinks, *lse.shape, out.shape[2])


def open_cudnn(
    max_rows: int, max_len: int, shapes: Sequence[tuple[int, int]], like: Tensor, has_sinks: bool = False
) -> DenseAttention | None:
    """None unless cuDNN gives right answers here. `shapes` has the heads and dims of queries, keys and values."""
    generator, length = torch.Generator(like.device).manual_seed(0), min(max_len, 200)
    queries, keys, values = (like.new_empty(length, *shape).normal_(generator=generator) for shape in shapes)
    queries, results = queries[: min(max_rows, length // 2)], []
    sinks = torch.linspace(0, 8, shapes[0][0], device=like.device) if has_sinks else None
    try:
        for kind in (DenseAttention, CudnnDenseAttention):
            dense = kind(max_rows, max_len, like.device)
            results.append(out := like.new_zeros(*queries.shape[:2], values.shape[2]))
            layout = Layout.of((queries, keys, values, out), None, None, sinks)
            dense((queries, keys, values, out), layout, dense.upload_lengths(len(queries), length, layout), sinks)
        if torch.allclose(results[0], results[1], rtol=0.03, atol=0.03):
            return dense
        reason = "its answer is wrong"
    # cuDNN's errors share no class.
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip():.200}"
    logger.warning("Long prompts will take longer, since cuDNN's attention does not work here (%r).", reason)
    return None
