"""A model's text through the parsers of a chat reply, without an engine."""

import json
import random
from itertools import pairwise
from types import SimpleNamespace

from outrider.deploy.api.chat.answer_parser import AnswerParser
from outrider.deploy.api.openai.protocol import ChatBody
from outrider.engine.requests.types import LogitsProcessing, Output, Request, Sampling
from outrider.engine.text.tools.parser import joined


def chat_with(tools, **fields):
    declared = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in tools.items()]
    return ChatBody.model_validate({"messages": [{"role": "user", "content": "Hi"}], "tools": declared, **fields})


def answer_parser(body, tool_parser, reasoning_parser=None, is_open=False):
    options = SimpleNamespace(tool_call_parser=tool_parser, reasoning_parser=reasoning_parser, reasoning_config=None)
    request = Request(
        "a", [1], 99, Sampling(0), processing=LogitsProcessing(prompt_thinking_tokens=0 if is_open else -1)
    )
    return AnswerParser(body, request, options)


def pieces_of(text, body, *parsers, is_open=False, finish="stop", stop=None, num_cuttings=3):
    """The reply's pieces, which must be the same whole, by the character, and cut at random."""
    rng, places, results = random.Random(text), range(len(text) + 1), []
    for cuts in ([], places, *(sorted(rng.choices(places, k=6)) for _ in range(num_cuttings))):
        parser = answer_parser(body, *parsers, is_open=is_open)
        *deltas, last = (text[start:end] for start, end in pairwise([0, *cuts, len(text)]))
        outputs = [*(Output("a", [], delta) for delta in deltas), Output("a", [], last, finish, stop)]
        results.append(joined([piece for output in outputs for piece in parser.add(output)]))
        assert results[-1] == results[0], (text, cuts)
    return results[0]


def calls_of(pieces):
    pieces = [each for each in pieces if each.kind in ("call", "arguments")]
    return [(name.text, json.loads(given.text)) for name, given in zip(pieces[::2], pieces[1::2], strict=True)]


def text_of(pieces, kind="content"):
    return "".join(each.text for each in pieces if each.kind == kind)
