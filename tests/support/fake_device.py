"""A model in integers, which tracks what every cache cell holds."""

from outrider.engine.messages import DECODING, Commit, Plan

BLOCK, STOP, NUM_TOKENS = 4, 0, 23


def next_token(tokens):
    return hash(tuple(tokens)) % NUM_TOKENS


def expected_output(request):
    tokens = list(request.prompt_ids)
    while len(tokens) < request.max_len and tokens[-1] != STOP:
        tokens.append(next_token(tokens))
    return tokens[len(request.prompt_ids) :]


class FakeDevice:
    """A cell holds the tokens up to its position, so a read of anyone else's cell shows."""

    def __init__(self, rng, has_head):
        self.has_head, self.head_cells = has_head, {}
        self.rng, self.cells, self.slots, self.outputs, self.finished = rng, {}, {}, {}, set()

    def run(self, plan: Plan) -> Commit:
        for join in plan.joins:
            self.slots[join.slot] = (join, list(join.token_ids), [])
        runs = [self._run_entry(entry) for entry in plan.entries]
        ended = [entry.slot for entry, run in zip(plan.entries, runs, strict=True) if run and self._ended(entry.slot)]
        return Commit(plan.epoch, plan.header.step, runs, ended)

    def _ended(self, slot):
        return self.slots[slot][0].request_id in self.finished

    def _run_head(self, entry, start):
        join, tokens, blocks = self.slots[entry.slot]
        end = start + entry.num_tokens + entry.max_drafts + max(1, entry.next_drafts)
        for position in range(1, min(end, join.max_len - 1)):
            cell = (blocks[position // BLOCK], position % BLOCK)
            if position < max(start + 1, join.num_cached):
                assert self.head_cells[cell] == tokens[: position + 1]
            else:
                self.head_cells[cell] = tokens[: position + 1] if position < len(tokens) else "a draft"

    def _run_entry(self, entry):
        join, tokens, blocks = self.slots[entry.slot]
        blocks += entry.new_blocks
        start = len(tokens) - 1 if entry.start == DECODING else entry.start
        for _ in range(entry.samples * self.rng.randint(1, 1 + entry.max_drafts)):
            if len(tokens) < join.max_len:
                tokens.append(next_token(tokens))
        for position in range(min(start + entry.num_tokens + entry.max_drafts, join.max_len - 1)):
            cell = (blocks[position // BLOCK], position % BLOCK)
            if position < max(start, join.num_cached):
                assert self.cells[cell] == tokens[: position + 1]
            else:
                is_real = position < len(tokens) - entry.samples
                self.cells[cell] = tokens[: position + 1] if is_real else "a rejected draft"
        if self.has_head:
            self._run_head(entry, start)
        run = tokens[start + entry.num_tokens :] if entry.samples and not self._ended(entry.slot) else []
        run = run[: run.index(STOP) + 1] if STOP in run else run
        self.outputs.setdefault(join.request_id, []).extend(run)
        if run and (run[-1] == STOP or len(tokens) == join.max_len):
            self.finished.add(join.request_id)
        return run
