"""A model in integers, which tracks what every KV slot holds."""

from outrider.engine.messages import DECODING, Commit, StepPlan

BLOCK, STOP, NUM_TOKENS = 4, 0, 23


def next_token(tokens):
    return hash(tuple(tokens)) % NUM_TOKENS


def expected_output(request):
    tokens = list(request.prompt_ids)
    while len(tokens) < request.max_len and tokens[-1] != STOP:
        tokens.append(next_token(tokens))
    return tokens[len(request.prompt_ids) :]


class FakeDevice:
    """A slot holds the tokens up to its position, so a read of another request's slot shows."""

    def __init__(self, rng, has_head):
        self.has_head, self.head_slots = has_head, {}
        self.rng, self.slot_mapping, self.request_indices, self.outputs, self.finished = rng, {}, {}, {}, set()

    def run(self, plan: StepPlan) -> Commit:
        for new_request in plan.new_requests:
            self.request_indices[new_request.request_index] = (new_request, list(new_request.token_ids), [])
        runs = [self._run_entry(entry) for entry in plan.entries]
        ended = [
            entry.request_index
            for entry, run in zip(plan.entries, runs, strict=True)
            if run and self._ended(entry.request_index)
        ]
        return Commit(plan.epoch, plan.header.step, runs, ended)

    def _ended(self, request_index):
        return self.request_indices[request_index][0].request_id in self.finished

    def _run_head(self, entry, start):
        new_request, tokens, blocks = self.request_indices[entry.request_index]
        end = start + entry.num_tokens + entry.max_drafts + max(1, entry.next_drafts)
        for position in range(1, min(end, new_request.max_len - 1)):
            slot = (blocks[position // BLOCK], position % BLOCK)
            if position < max(start + 1, new_request.num_cached):
                assert self.head_slots[slot] == tokens[: position + 1]
            else:
                self.head_slots[slot] = tokens[: position + 1] if position < len(tokens) else "a draft"

    def _run_entry(self, entry):
        new_request, tokens, blocks = self.request_indices[entry.request_index]
        blocks += entry.new_blocks
        start = len(tokens) - 1 if entry.start == DECODING else entry.start
        for _ in range(entry.samples * self.rng.randint(1, 1 + entry.max_drafts)):
            if len(tokens) < new_request.max_len:
                tokens.append(next_token(tokens))
        for position in range(min(start + entry.num_tokens + entry.max_drafts, new_request.max_len - 1)):
            slot = (blocks[position // BLOCK], position % BLOCK)
            if position < max(start, new_request.num_cached):
                assert self.slot_mapping[slot] == tokens[: position + 1]
            else:
                is_real = position < len(tokens) - entry.samples
                self.slot_mapping[slot] = tokens[: position + 1] if is_real else "a rejected draft"
        if self.has_head:
            self._run_head(entry, start)
        run = tokens[start + entry.num_tokens :] if entry.samples and not self._ended(entry.request_index) else []
        run = run[: run.index(STOP) + 1] if STOP in run else run
        self.outputs.setdefault(new_request.request_id, []).extend(run)
        if run and (run[-1] == STOP or len(tokens) == new_request.max_len):
            self.finished.add(new_request.request_id)
        return run
