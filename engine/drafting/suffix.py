"""Suffix decoding: drafts what usually followed the last tokens, in this request or in outputs with the same salt."""

from array import array
from collections.abc import Sequence

from ..config.engine_config import EngineConfig
from .lookup import DraftRequest, Lookup, Proposal
from .ngram import look_up

# Each takes 24 bytes. On a collision, the new context replaces the old one.
NUM_ENTRIES = 2**22
_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)
_MAX_COUNT = 255


def _zeros(kind: str) -> "array[int]":
    return array(kind, [0]) * NUM_ENTRIES


class SuffixDrafter(Lookup):
    """A hash table keeps the majority next token for contexts of a few lengths."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._options = options = config.speculation
        self._longest = options.suffix_decoding_max_tree_depth
        self._lengths = [length for length in _LENGTHS if length < self._longest] + [self._longest]
        self._keys, self._tokens, self._votes, self._counts, self._seen_at = map(_zeros, "qiHHq")
        self._num_answers = 0

    def _find(self, salt: str, context: Sequence[int]) -> tuple[int, int]:
        """The context's bucket and key. The salt is in the key, so no other tenant's entry matches."""
        key = hash((salt, *context))
        return key % NUM_ENTRIES, key

    def _holds(self, bucket: int, key: int) -> bool:
        age = self._num_answers - self._seen_at[bucket]
        return self._keys[bucket] == key and age < self._options.suffix_decoding_max_cached_requests

    def learn(self, request: DraftRequest, num_new: int) -> None:
        token_ids, first = request.token_ids, len(request.token_ids) - num_new
        self._num_answers += first == request.new_request.num_prompt_tokens
        for position in range(first, len(token_ids)):
            token = token_ids[position]
            for length in (length for length in self._lengths if length <= position):
                bucket, key = self._find(request.new_request.cache_salt, token_ids[position - length : position])
                if not self._holds(bucket, key):
                    self._keys[bucket], self._votes[bucket], self._counts[bucket] = key, 0, 0
                # Boyer and Moore's vote. A tie goes to the newer token.
                if self._tokens[bucket] == token:
                    self._votes[bucket] += 1
                elif self._votes[bucket] > 1:
                    self._votes[bucket] -= 1
                else:
                    self._tokens[bucket], self._votes[bucket] = token, 1
                self._counts[bucket] += 1
                if self._counts[bucket] > _MAX_COUNT:
                    self._votes[bucket], self._counts[bucket] = (
                        (self._votes[bucket] + 1) // 2,
                        self._counts[bucket] // 2,
                    )
                self._seen_at[bucket] = self._num_answers

    def _next(self, salt: str, context: list[int]) -> tuple[int, int]:
        """The bucket and the length of the longest known suffix."""
        found = (0, 0)
        for length in self._lengths:
            bucket, key = self._find(salt, context[-length:])
            if length > len(context) or not self._holds(bucket, key):
                break
            found = bucket, length
        return found

    def propose(self, request: DraftRequest, max_drafts: int) -> Proposal:
        salt, context = request.new_request.cache_salt, request.token_ids[-self._longest :].tolist()
        own = look_up(request.token_ids, 1, self._longest, max_drafts)
        bucket, match_len = self._next(salt, context)
        count = min(max_drafts, int(self._options.suffix_decoding_max_spec_factor * max(match_len, own.match_len)))
        if own.match_len >= match_len:
            return Proposal(own.token_ids[:count], own.match_len)
        drafts: list[int] = []
        chance, length = 1.0, match_len
        while length and len(drafts) < count:
            chance *= self._votes[bucket] / self._counts[bucket]
            if chance < self._options.suffix_decoding_min_token_prob:
                break
            drafts.append(self._tokens[bucket])
            bucket, length = self._next(salt, context + drafts)
        return Proposal(drafts, match_len)
