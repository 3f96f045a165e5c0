"""How a model is sharded among ranks, as plain numbers."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..errors import StartupError
from ..spec import ModelSpec
from ..weights.quantization import MIN_GROUP_SIZE
from .stages import Partition


def _even_part(size: int, index: int, count: int) -> slice:
    return slice(size * index // count, size * (index + 1) // count)


class Shard(NamedTuple):
    tp_rank: int = 0
    tp_size: int = 1
    ep_rank: int = 0
    ep_size: int = 1  # 1 without EP, where each expert is sharded by TP
    pp_rank: int = 0
    pp_size: int = 1
    num_redundant: int | None = None  # the spare slots for experts on all ranks together; None without EPLB
    first_ep_size: int = 0  # of an elastic engine. It sets a rank's number of slots at every later size
    pp_partition: Partition = ()  # empty without PP

    @property
    def is_last_stage(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    def layers(self, target: ModelSpec) -> range:
        if self.pp_size == 1:
            return range(len(target.layers))
        first = sum(self.pp_partition[: self.pp_rank])
        return range(first, first + self.pp_partition[self.pp_rank])

    def attention_layers(self, target: ModelSpec) -> slice:
        """This stage's, among `target.sublayers("attention")`."""
        own, counts = self.layers(target), [sum(each.kind == "attention" for each in layer) for layer in target.layers]
        return slice(sum(counts[: own.start]), sum(counts[: own.stop]))

    def stage_spec(self, target: ModelSpec) -> ModelSpec:
        """With this rank's layers and head counts. PP does not cut a draft head."""
        own = self.layers(target)
        spec = replace(self.local_spec(target), layers=target.layers[own.start : own.stop])
        return spec if spec.sublayers("recurrent") else replace(spec, recurrent=None)

    @property
    def exchanges_rows(self) -> bool:
        """Whether its experts serve other DP groups too. The TP ranks of one group hold the same rows anyway."""
        return self.ep_size > self.tp_size

    def columns(self, width: int) -> slice:
        return _even_part(width, self.tp_rank, self.tp_size)

    def heads(self, count: int, head_width: int) -> slice:
        """With fewer heads than ranks, a head is replicated on neighbouring ranks."""
        first = count * self.tp_rank // self.tp_size
        return slice(first * head_width, (first + max(1, count // self.tp_size)) * head_width)

    def vocab_per_rank(self, vocab_size: int) -> int:
        return -(-vocab_size // self.tp_size)

    def tokens(self, vocab_size: int) -> slice:
        """Only the last shard is short, so gathered logits have their padding at the end."""
        size = self.vocab_per_rank(vocab_size)
        return slice(self.tp_rank * size, min(vocab_size, (self.tp_rank + 1) * size))

    def experts(self, count: int, rank: int | None = None) -> range:
        return range(count)[_even_part(count, self.ep_rank if rank is None else rank, self.ep_size)]

    def slots(self, count: int, rank: int | None = None) -> range:
        """The ids by which rows are sent to a rank. Without EPLB they are those of its experts."""
        if self.num_redundant is None:
            return self.experts(count, rank)
        size = -(-(count + self.num_redundant) // (self.first_ep_size or self.ep_size))
        rank = self.ep_rank if rank is None else rank
        return range(rank * size, (rank + 1) * size)

    def first_experts(self, count: int, rank: int | None = None) -> list[int]:
        """Those that a rank loads."""
        slots = self.slots(count, rank)
        return list(slots) if self.num_redundant is None else self.placement(count)[slots.start : slots.stop]

    def placement(self, count: int, earlier: Sequence[int] = ()) -> list[int]:
        """The expert in each slot of all ranks. It keeps what it can of `earlier`, which may be of another EP size.

        A rank begins with its own experts, and then the next ones. A rank that joins later copies some of each.
        """
        size, num_ranks = len(self.slots(count)), self.first_ep_size or self.ep_size
        starts, total = [_even_part(count, rank, num_ranks).start for rank in range(num_ranks)], size * self.ep_size
        first = [(start + slot) % count for start in starts for slot in range(size)]
        copies = [(start + slot) % count for slot in range(size) for start in starts]
        slots = [*earlier, *(first + copies * (total // len(copies)))[len(earlier) :]][:total]
        held = Counter(slots)
        missing = [expert for expert in range(count) if expert not in held]
        # Every rank takes its turn, so that they share the reads.
        for slot in sorted(range(total), key=lambda slot: -(slot % size)):
            if missing and held[slots[slot]] > 1:
                held[slots[slot]] -= 1
                slots[slot] = missing.pop()
        return slots

    def local_spec(self, spec: ModelSpec) -> ModelSpec:
        """With this rank's head counts, which shape its cache."""
        size = self.tp_size
        if own := spec.recurrent:
            own = replace(own, num_heads=own.num_heads // size, num_groups=own.num_groups // size)
        kv_heads = max(1, spec.num_kv_heads // size)
        if full := spec.full_kv:
            full = full._replace(num_kv_heads=max(1, full.num_kv_heads // size))
        return replace(spec, num_heads=spec.num_heads // size, num_kv_heads=kv_heads, full_kv=full, recurrent=own)


UNSHARDED = Shard()


def _mlp_and_recurrent_widths(spec: ModelSpec, shard: Shard) -> dict[str, int]:
    """Those that TP shares out as the inputs of a row-parallel layer."""
    widths = {"dense layers": spec.intermediate_size} if spec.sublayers("dense") else {}
    if own := spec.recurrent:
        widths["recurrent values"] = own.num_heads * own.value_dim
    if experts := spec.experts:
        widths |= {"experts": experts.width if shard.ep_size == 1 else 0, "shared experts": experts.shared_width}
    return widths


def _straddled_blocks(spec: ModelSpec, shard: Shard, block: tuple[int, int]) -> list[str]:
    """The weights whose FP8 blocks would straddle two ranks."""
    (rows, columns), held = block, shard.local_spec(spec)
    if latent := spec.latent:
        by_head = {"queries": (latent.plain_dim + spec.head_dim, rows), "attention output": (latent.value_dim, columns)}
        by_head["keys and values"] = (latent.plain_dim + latent.value_dim, rows)
    else:
        by_head = {"queries": (spec.head_dim, rows), "attention output": (spec.head_dim, columns)}
    cut = [name for name, (width, size) in by_head.items() if held.num_heads * width % size]
    if spec.num_kv_heads > 1 and held.num_kv_heads * spec.head_dim % rows:
        cut.append("keys and values")
    widths = {"recurrent keys": own.num_groups * own.key_dim} if (own := spec.recurrent) else {}
    widths |= _mlp_and_recurrent_widths(spec, shard)
    return cut + [name for name, width in widths.items() if width % (shard.tp_size * math.lcm(rows, columns))]


def _straddled_groups(spec: ModelSpec, shard: Shard, group_size: int) -> list[str]:
    """The weights whose smallest 4-bit groups would straddle two ranks. A larger group's scale is repeated."""
    widths = {"attention output": spec.num_heads * (spec.latent.value_dim if spec.latent else spec.head_dim)}
    widths |= _mlp_and_recurrent_widths(spec, shard)
    return [name for name, width in widths.items() if width % (shard.tp_size * group_size)]


def _check_scales(spec: ModelSpec, shard: Shard, owner: str) -> None:
    if not spec.quantization or shard.tp_size == 1:
        return
    cuts = {}
    if block := spec.quantization.block:
        cuts[f"FP8 blocks of {block}"] = _straddled_blocks(spec, shard, block)
    for encoding in spec.quantization.encodings:
        if size := MIN_GROUP_SIZE.get(encoding):
            cuts[f"{encoding.upper()} weights within {size} inputs"] = _straddled_groups(spec, shard, size)
    for what, cut in cuts.items():
        if cut:
            other_way = ", or set enable_expert_parallel" if cut == ["experts"] else ""
            raise StartupError(
                f"tensor_parallel_size is {shard.tp_size}, which would cut the {what} in {owner} {cut[0]}. "
                f"Choose another{other_way}."
            )


def check_sharding(spec: ModelSpec, shard: Shard, owner: str, vocab_size: int | None = None) -> None:
    """`vocab_size` is that of a head's own logits."""
    size = shard.tp_size
    widths = {"intermediate_size": spec.intermediate_size}
    if spec.experts and shard.ep_size == 1:
        widths["experts' width"] = spec.experts.width
    vocab_size = vocab_size or spec.vocab_size
    problems = [f"exceeds {owner} {name}, {width}" for name, width in widths.items() if width < size]
    if spec.num_heads % size:
        problems.append(f"does not divide {owner} {spec.num_heads} attention heads")
    if spec.recurrent and spec.recurrent.num_groups % size:
        problems.append(f"does not divide {owner} {spec.recurrent.num_groups} groups of recurrent heads")
    for kv_heads in (each.num_kv_heads for each in spec.by_kv_shape()):
        if kv_heads % size and size % kv_heads:
            problems.append(f"neither divides nor is a multiple of {owner} {kv_heads} KV heads")
    if shard.vocab_per_rank(vocab_size) * (size - 1) >= vocab_size:
        problems.append(f"leaves a rank none of {owner} {vocab_size} tokens")
    if problems:
        raise StartupError(f"tensor_parallel_size is {size}, which {problems[0]}. Choose another.")
    for each in spec.by_kv_shape():
        _check_scales(each, shard, owner)
    if spec.experts and len(shard.slots(spec.experts.count)) > spec.experts.count:
        raise StartupError(
            f"eplb_config.num_redundant_experts is {shard.num_redundant}, which gives a rank more slots than {owner} "
            f"{spec.experts.count} experts. Lower it."
        )
    if spec.experts and spec.experts.count < shard.ep_size:
        raise StartupError(
            f"enable_expert_parallel would spread {owner} {spec.experts.count} experts over {shard.ep_size} "
            "ranks. Lower data_parallel_size or tensor_parallel_size."
        )
