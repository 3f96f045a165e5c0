"""Drafts what usually followed the newest tokens, in earlier answers under the same salt or in the request itself."""

from array import array
from collections.abc import Sequence

from ..config.resolved import EngineConfig
from .drafter import Followed, Lookup, Proposal
from .ngram import look_up

# At 24 bytes each. A new context takes the place of whichever was there.
NUM_ENTRIES = 2**22
_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)
_MOST_COUNT = 255


def _zeros(kind: str) -> "array[int]":
    return array(kind, [0]) * NUM_ENTRIES


class SuffixDrafter(Lookup):
    """For contexts of a few lengths, a hash table keeps the next token that has the majority."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._options = options = config.speculation
        self._longest = options.suffix_decoding_max_tree_depth
        self._lengths = [length for length in _LENGTHS if length < self._longest] + [self._longest]
        self._keys, self._tokens, self._leads, self._counts, self._seen_at = map(_zeros, "qiHHq")
        self._num_answers = 0

    def _find(self, salt: str, context: Sequence[int]) -> tuple[int, int]:
        """The context's place, and its key. The salt is in the key, so no other tenant's entry matches."""
        key = hash((salt, *context))
        return key % NUM_ENTRIES, key

    def _holds(self, place: int, key: int) -> bool:
        age = self._num_answers - self._seen_at[place]
        return self._keys[place] == key and age < self._options.suffix_decoding_max_cached_requests

    def learn(self, request: Followed, num_new: int) -> None:
        token_ids, first = request.token_ids, len(request.token_ids) - num_new
        self._num_answers += first == request.join.num_prompt_tokens
        for position in range(first, len(token_ids)):
            token = token_ids[position]
            for length in (length for length in self._lengths if length <= position):
                place, key = self._find(request.join.cache_salt, token_ids[position - length : position])
                if not self._holds(place, key):
                    self._keys[place], self._leads[place], self._counts[place] = key, 0, 0
                # Boyer and Moore's vote. A tie goes to the newer token.
                if self._tokens[place] == token:
                    self._leads[place] += 1
                elif self._leads[place] > 1:
                    self._leads[place] -= 1
                else:
                    self._tokens[place], self._leads[place] = token, 1
                self._counts[place] += 1
                if self._counts[place] > _MOST_COUNT:
                    self._leads[place], self._counts[place] = (self._leads[place] + 1) // 2, self._counts[place] // 2
                self._seen_at[place] = self._num_answers

    def _next(self, salt: str, context: list[int]) -> tuple[int, int]:
        """The place and the length of the longest ending that is known."""
        found = (0, 0)
        for length in self._lengths:
            place, key = self._find(salt, context[-length:])
            if length > len(context) or not self._holds(place, key):
                break
            found = place, length
        return found

    def propose(self, request: Followed, max_drafts: int) -> Proposal:
        salt, context = request.join.cache_salt, request.token_ids[-self._longest :].tolist()
        own = look_up(request.token_ids, 1, self._longest, max_drafts)
        place, match_len = self._next(salt, context)
        count = min(max_drafts, int(self._options.suffix_decoding_max_spec_factor * max(match_len, own.match_len)))
        if own.match_len >= match_len:
            return Proposal(own.token_ids[:count], own.match_len)
        drafts: list[int] = []
        chance, length = 1.0, match_len
        while length and len(drafts) < count:
            chance *= self._leads[place] / self._counts[place]
            if chance < self._options.suffix_decoding_min_token_prob:
                break
            drafts.append(self._tokens[place])
            place, length = self._next(salt, context + drafts)
        return Proposal(drafts, match_len)
