"""A script that compiles a grammar within bounds, and prints any error. It reads `_compile`'s arguments as JSON.

llguidance recurses once for each chained rule, and some patterns take quadratic memory. Either would end a server.
"""

import json
import resource
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

_MEMORY_BYTES, _CPU_S = 2**30, 20
# Half of what a server's threads usually have.
_STACK_BYTES = 4 * 2**20


def _compile(source: str, tokenizer: str, vocab_size: int | None, eos_token_ids: list[int] | None) -> None:
    matcher = LLMatcher(LLTokenizer(tokenizer, vocab_size, eos_token_ids, slices=[]), source, log_level=0)
    matcher.compute_bitmask()
    print(matcher.get_error(), end="")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_S, _CPU_S))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=json.load(sys.stdin)).start()
