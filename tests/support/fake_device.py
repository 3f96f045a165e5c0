"""A model in integers, which tracks what every KV slot holds."""

from types import SimpleNamespace

from outrider.engine.messages import DECODING, Commit, StepPlan
from outrider.models.heads.spec import BlockHeadSpec
from outrider.models.spec import ModelSpec, RecurrentSpec, RopeSpec, Sublayer

BLOCK, STOP, NUM_TOKENS = 4, 0, 23
# Each attention layer's window, and whether a recurrent layer follows them.
CACHES = {
    "full": ((None,), False),
    "sliding": ((6,), False),
    "mixed": ((5, None, 5), False),
    "two windows": ((3, 9), False),
    "recurrent": ((None,), True),
    "all": ((None, None, 5), True),
}


def fake_spec(cache="full"):
    """A recurrent state takes five slots, or fewer at TP2."""
    windows, is_recurrent = CACHES[cache]
    layers = [(Sublayer("attention", "", "", window),) for window in windows]
    layers += [(Sublayer("recurrent", "", ""),)] * is_recurrent
    recurrent = RecurrentSpec("mamba", 2, 2, 2, 2, 2) if is_recurrent else None
    return ModelSpec(NUM_TOKENS, 2, 2, 1, 1, 2, tuple(layers), 99, 1, RopeSpec((), 1), True, recurrent=recurrent)


def fake_block_head(max_positions, depth):
    sizes = dict.fromkeys(("mask_token_id", "target_width", "draft_vocab_size"), 1)
    parts = {"masks": (), "has_embedding": False, "has_lm_head": False, "confidence_inputs": "states"}
    blocks = SimpleNamespace(max_positions=max_positions)
    return BlockHeadSpec("", blocks, num_drafts=depth, samples_from_anchor=False, **sizes, **parts)


def next_token(tokens):
    return hash(tuple(tokens)) % NUM_TOKENS


def expected_output(request):
    tokens = list(request.prompt_ids)
    while len(tokens) < request.max_len and tokens[-1] != STOP:
        tokens.append(next_token(tokens))
    return tokens[len(request.prompt_ids) :]


def slot_of(blocks, position):
    return blocks[position // BLOCK], position % BLOCK


class FakeDevice:
    """A slot holds its table and the tokens up to its position, so a read of any other slot shows."""

    def __init__(self, rng, config):
        self.head, self.head_slots, self.spec = config.head and config.head.spec, {}, config.target.spec
        self.rng, self.slots, self.requests, self.outputs, self.finished = rng, {}, {}, {}, set()
        layers = zip(config.cache.layout.places, self.spec.sublayers("attention"), strict=True)
        self.windows = {place.table: layer.window for place, layer in layers}
        self.state_slots, self.state_ends, self.num_restored = range(config.cache.state_slots), {}, 0

    def run(self, plan: StepPlan) -> Commit:
        starts = {entry.request_index: entry.start for entry in plan.entries}
        for new in plan.new_requests:
            self.requests[new.request_index] = (new, list(new.token_ids), [[] for _ in self.windows])
            self.state_ends[new.request_index] = start = starts[new.request_index] if new.restored_state else 0
            for slot in self.state_slots if new.restored_state else ():
                assert self.slots[slot_of(new.restored_state, slot)] == ("state", slot, new.token_ids[:start])
            self.num_restored += bool(new.restored_state)
        runs = [self._run_entry(entry) for entry in plan.entries]
        ended = [
            entry.request_index
            for entry, run in zip(plan.entries, runs, strict=True)
            if run and self._ended(entry.request_index)
        ]
        return Commit(plan.epoch, plan.header.step, runs, ended)

    def _ended(self, request_index):
        return self.requests[request_index][0].request_id in self.finished

    def _run_head(self, entry, start):
        new_request, tokens, tables = self.requests[entry.request_index]
        end = start + entry.num_tokens + entry.max_drafts + max(1, entry.next_drafts)
        for position in range(1, min(end, new_request.max_len - 1)):
            slot = slot_of(tables[0], position)
            if position < max(start + 1, new_request.num_cached):
                assert self.head_slots[slot] == tokens[: position + 1]
            else:
                self.head_slots[slot] = tokens[: position + 1] if position < len(tokens) else "a draft"

    def _run_block_head(self, entry, start):
        new_request, tokens, tables = self.requests[entry.request_index]
        # As late as the anchor can be.
        anchor = start + entry.num_tokens + entry.max_drafts
        for position in range(min(anchor + self.head.lookahead(entry.next_drafts), new_request.max_len - 1)):
            slot = slot_of(tables[0], position)
            if position < max(start, new_request.num_cached):
                assert self.head_slots[slot] == tokens[: position + 1]
            else:
                self.head_slots[slot] = tokens[: position + 1] if position < len(tokens) - entry.samples else "a mask"

    def _attend(self, entry, start, table):
        new_request, tokens, tables = self.requests[entry.request_index]
        first = max(0, start - self.windows[table] + 1) if self.windows[table] else 0
        for position in range(first, min(start + entry.num_tokens + entry.max_drafts, new_request.max_len - 1)):
            slot, expected = slot_of(tables[table], position), (table, tokens[: position + 1])
            if position < max(start, new_request.num_cached):
                assert self.slots[slot] == expected
            else:
                self.slots[slot] = expected if position < len(tokens) - entry.samples else "a rejected draft"

    def _scan_chunk(self, entry):
        assert self.state_ends[entry.request_index] == entry.start
        self.state_ends[entry.request_index] = end = entry.start + entry.num_tokens
        for slot in self.state_slots if entry.saved_state else ():
            assert not entry.samples
            self.slots[slot_of(entry.saved_state, slot)] = ("state", slot, self.requests[entry.request_index][1][:end])

    def _run_entry(self, entry):
        new_request, tokens, tables = self.requests[entry.request_index]
        for table, blocks in enumerate(entry.new_blocks):
            tables[table] += blocks
        start = len(tokens) - 1 if entry.start == DECODING else entry.start
        for _ in range(entry.samples * self.rng.randint(1, 1 + entry.max_drafts)):
            if len(tokens) < new_request.max_len:
                tokens.append(next_token(tokens))
        for table in self.windows:
            self._attend(entry, start, table)
        if self.spec.recurrent and entry.start != DECODING:
            self._scan_chunk(entry)
        if isinstance(self.head, BlockHeadSpec):
            self._run_block_head(entry, start)
        elif self.head:
            self._run_head(entry, start)
        run = tokens[start + entry.num_tokens :] if entry.samples and not self._ended(entry.request_index) else []
        run = run[: run.index(STOP) + 1] if STOP in run else run
        self.outputs.setdefault(new_request.request_id, []).extend(run)
        if run and (run[-1] == STOP or len(tokens) == new_request.max_len):
            self.finished.add(new_request.request_id)
        return run
