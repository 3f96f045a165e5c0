"""Rewrites a conversation that its template would refuse or partly drop. Any other is left unchanged.

A user's or tool's text never moves into a message of another role, where its control tokens would take effect.
"""

import hashlib
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from itertools import groupby, takewhile
from typing import Any

from ...config.tool_parsers import HARMONY_TOOL_PARSER, TOOL_PARSERS
from ...requests.errors import RequestError
from .limits import SHORT_ID_CHARS, TemplateLimits, system_layout
from .messages import Message, Tools, as_json, joined_text, text_of


def fit_messages(messages: list[Message], limits: TemplateLimits) -> list[Message]:
    if limits.drops_results and any(each["role"] == "tool" for each in messages):
        raise RequestError(
            "the chat template leaves out tool messages. Send results as user messages, or start the model with a "
            "chat_template for tools.",
            "messages",
        )
    if limits.needs_result_names:
        messages = list(_with_named_results(messages))
    if system_layout(messages) in limits.refused_system_layouts:
        messages = with_one_system_message(messages)
    if limits.needs_alternation:
        messages = list(_alternating(messages))
    if limits.shows_system_only_in_last_turn:
        messages = _with_system_in_last_user_message(messages)
    if limits.needs_single_calls:
        messages = _with_single_calls(messages)
    if limits.needs_short_ids:
        messages = list(_with_short_ids(messages))
    if limits.numbers_calls_by_message:
        messages = list(_with_results_numbered_by_message(messages))
    if limits.needs_text_arguments:
        messages = [_with_text_arguments(each) for each in messages]
    return messages


def fit_tools(tools: Tools, limits: TemplateLimits) -> Tools:
    return [_with_all_keys(tool) for tool in tools] if tools and limits.needs_whole_tools else tools


def _with_all_keys(tool: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(tool, Mapping) or not isinstance(function := tool.get("function"), Mapping):
        return tool
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return {**tool, "function": {**function, **{key: function.get(key) or each for key, each in defaults.items()}}}


def with_one_system_message(messages: list[Message]) -> list[Message]:
    system = [each for each in messages if each["role"] == "system"]
    others = [each for each in messages if each["role"] != "system"]
    return [system[0] | {"content": joined_text(system)}, *others] if system else others


def _with_system_in_last_user_message(messages: list[Message]) -> list[Message]:
    """Mistral-Nemo's template writes it there itself, but only while no call or answer follows."""
    users = [index for index, each in enumerate(messages) if each["role"] == "user"]
    if not users or messages[0]["role"] != "system" or messages[-1]["role"] == "user":
        return messages
    last = users[-1]
    merged = messages[last] | {"content": joined_text([messages[0], messages[last]])}
    return [*messages[1:last], merged, *messages[last + 1 :]]


def _alternating(messages: list[Message]) -> Iterator[Message]:
    """Users and answers take turns, a user first. Calls and their results stand before an answer."""
    expected = "user"
    for message in _merged_runs(messages):
        role = message["role"]
        if role in ("user", "assistant"):
            if role != expected:
                yield {"role": expected, "content": ""}
            is_answer = role == "assistant" and "tool_calls" not in message
            expected = "user" if is_answer else "assistant"
        yield message


def _merged_runs(messages: list[Message]) -> Iterator[Message]:
    for role, group in groupby(messages, key=lambda each: each["role"]):
        run = list(group)
        if role not in ("user", "assistant") or len(run) == 1:
            yield from run
            continue
        calls = [call for each in run for call in each.get("tool_calls", ())]
        yield run[-1] | {"content": joined_text(run)} | ({"tool_calls": calls} if calls else {})


def _with_single_calls(messages: list[Message]) -> list[Message]:
    """Each call becomes a turn of its own, followed by its result."""
    fitted, waiting = [], deque(messages)
    while waiting:
        message = waiting.popleft()
        if len(calls := message.get("tool_calls", ())) < 2:
            fitted.append(message)
            continue
        count = sum(1 for _ in takewhile(lambda each: each["role"] == "tool", waiting))
        results = _results_by_call(calls, [waiting.popleft() for _ in range(count)])
        for index, call in enumerate(calls):
            turn = {"role": message["role"], "content": ""} if index else message
            fitted += [turn | {"tool_calls": [call]}, *results[index]]
    return fitted


def _results_by_call(calls: list[dict[str, Any]], results: list[Message]) -> dict[int, list[Message]]:
    """By id, or else in order."""
    places = {str(call.get("id")): index for index, call in enumerate(calls)}
    has_ids, by_call = len(places) == len(calls), defaultdict(list)
    for index, result in enumerate(results):
        in_order = min(index, len(calls) - 1)
        by_call[places.get(str(result.get("tool_call_id")), in_order) if has_ids else in_order].append(result)
    return by_call


def _with_named_results(messages: list[Message]) -> Iterator[Message]:
    """OpenAI's results have only their call's id."""
    calls: list[dict[str, Any]] = []
    for is_result, group in groupby(messages, key=lambda each: each["role"] == "tool"):
        run = list(group)
        if is_result and calls:
            for index, results in sorted(_results_by_call(calls, run).items()):
                yield from ({"name": calls[index]["function"]["name"]} | each for each in results)
        else:
            calls = run[-1].get("tool_calls", [])
            yield from run


def _with_short_ids(messages: list[Message]) -> Iterator[Message]:
    """A call without an id is named by its place, and a result without one answers the next call."""
    unanswered = deque[str]()
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            calls = [call | {"id": _short_id(call.get("id") or (index, place))} for place, call in enumerate(calls)]
            message, unanswered = message | {"tool_calls": calls}, deque(call["id"] for call in calls)
        elif message["role"] == "tool":
            in_order = unanswered.popleft() if unanswered else index
            message = message | {"tool_call_id": _short_id(message.get("tool_call_id") or in_order)}
        yield message


def _short_id(given: object) -> str:
    if isinstance(given, str) and len(given) == SHORT_ID_CHARS:
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:SHORT_ID_CHARS]


def _with_results_numbered_by_message(messages: list[Message]) -> Iterator[Message]:
    """Kimi's ids count through the conversation. Its first template renumbers each message's calls, but no results."""
    shown: dict[str, str] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            shown = {str(call.get("id")): f"functions.{call['function']['name']}:{at}" for at, call in enumerate(calls)}
        elif (own_id := str(message.get("tool_call_id"))).startswith("functions."):
            message = message | {"tool_call_id": shown.get(own_id, own_id)}
        yield message


def with_calls_as_text(message: Message, tool_parser: str | None) -> Message:
    """For a template such as Granite's, which expects them in the content, as the model wrote them."""
    if message["role"] != "assistant" or "tool_calls" not in message:
        return message
    if tool_parser == HARMONY_TOOL_PARSER:
        # The model would copy them into its answer, where they are no calls.
        problem = "the chat template leaves out tool calls, and in the Harmony format they cannot be text."
        raise RequestError(f"{problem} Start the model with a chat_template for tools.", "messages")
    calls = [{key: call["function"][key] for key in ("name", "arguments")} for call in message["tool_calls"]]
    form = TOOL_PARSERS.get(tool_parser or "")
    if form and form.closers and not (form.tags or form.after_name or form.bare_start):  # as Hermes
        written = [f"{form.openers[0]}\n{as_json(call)}\n{form.closers[0]}" for call in calls]
    else:
        written = [(form.openers[0] if form and not form.closers else "") + as_json(calls)]
    return message | {"content": "\n".join(filter(None, [text_of(message), *written]))}


def _with_text_arguments(message: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message
