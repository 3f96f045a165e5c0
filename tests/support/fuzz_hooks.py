"""Loaded by schemathesis. With all its fields random, a body would rarely get past the first check."""

import random

import schemathesis

_CHAT = [{"role": "user", "content": "Hi"}]
_NEEDED = ("prompt", "messages", "input", "tokens", "max_tokens")


@schemathesis.hook
def map_body(context, body):
    rng = random.Random(repr(body))
    if not isinstance(body, dict) or rng.random() < 0.2:
        return body
    others = [name for name in body if name not in (*_NEEDED, "model")]
    thinned = {name: body[name] for name in (*_NEEDED, *rng.sample(others, min(2, len(others)))) if name in body}
    plain = {"prompt": "Hi", "input": "Hi", "max_tokens": 4}
    plain["messages"] = [_CHAT] if context.operation.path.endswith("batch") else _CHAT
    return {name: plain.get(name, value) if rng.random() < 0.6 else value for name, value in thinned.items()}
