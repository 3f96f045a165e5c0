"""Finds out what a chat template refuses or drops, by rendering small conversations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...requests.errors import RequestError
from .messages import Message, Tools, as_json, text_of

Render = Callable[[list[Message], Tools], str]
SHORT_ID_CHARS = 9
_SHORT_ID, _LONG_ID = "a" * SHORT_ID_CHARS, "call_" + "a" * 24
_BARE_TOOL = {"type": "function", "function": {"name": "probed_tool"}}
_TOOL = _BARE_TOOL | {"function": {"name": "probed_tool", "description": "Probes.", "parameters": {"properties": {}}}}
_ASKING, _ANSWERING = {"role": "user", "content": "Call."}, {"role": "assistant", "content": ""}
_ROLES = {"s": "system", "u": "user", "a": "assistant"}
# Several are tried, because a template may count turns or look only at the last message.
_SYSTEM_LAYOUTS = {"leading": ("ssu",), "late": ("us", "usu", "uasu", "uaus"), "spread": ("sus", "susu", "suasu")}


@dataclass(frozen=True)
class TemplateLimits:
    refused_system_layouts: frozenset[str] = frozenset()
    shows_system_only_in_last_turn: bool = False
    needs_alternation: bool = False
    needs_short_ids: bool = False
    needs_text_arguments: bool = False
    needs_single_calls: bool = False
    needs_whole_tools: bool = False
    needs_result_names: bool = False
    numbers_calls_by_message: bool = False
    drops_calls: bool = False  # though it shows the tools
    drops_results: bool = False  # without an error


def system_layout(messages: list[Message]) -> str | None:
    """None for what every template with a system role takes."""
    places = [index for index, message in enumerate(messages) if message["role"] == "system"]
    if places in ([], [0]):
        return None
    if len(places) == 1:
        return "late"
    return "leading" if places[-1] == len(places) - 1 else "spread"


def find_limits(render: Render, with_tools: bool) -> TemplateLimits:
    """A limit counts only if the template does render the conversation that respects it."""
    probe = _Probe(render, [_TOOL] if with_tools else None)
    if not probe.shows("uau"):
        return TemplateLimits()
    needs_result_names = not probe.with_result() and bool(probe.with_result(name="probed_call"))
    probe.result_fields = {"name": "probed_call"} if needs_result_names else {}
    answered = probe.with_result()
    has_system = probe.shows("su")
    refused = [name for name, layouts in _SYSTEM_LAYOUTS.items() if not all(map(probe.shows, layouts))]
    return TemplateLimits(
        refused_system_layouts=frozenset(refused if has_system else ()),
        shows_system_only_in_last_turn=has_system and probe.shows("ua") and not probe.shows("sua"),
        needs_alternation=not probe.shows("uu"),
        needs_whole_tools=with_tools and not _Probe(render, [_BARE_TOOL]).shows("u"),
        needs_result_names=needs_result_names,
        drops_results=bool(answered) and "probed result" not in answered,
        **_call_limits(probe),
    )


class _Probe:
    def __init__(self, render: Render, tools: Tools) -> None:
        self._render, self._tools = render, tools
        self.result_fields: dict[str, str] = {}  # that every tool message gets

    def shows(self, layout: str) -> bool:
        """`layout` has a letter for each message's role."""
        messages = [{"role": _ROLES[letter], "content": f"probed text {index}"} for index, letter in enumerate(layout)]
        return self._shows(messages, [text_of(each) for each in messages if each["role"] != "assistant"])

    def shows_calls(self, count: int, call_id: str, is_text: bool, texts: list[str] | None = None) -> bool:
        """Whether a round of calls shows their arguments, or else `texts`."""
        values = [f"probed value {index}" for index in range(count)]
        calls, results = [], []
        for index, value in enumerate(values):
            own_id, arguments = f"{call_id[:-1]}{index}", {"key": value}
            function = {"name": "probed_call", "arguments": as_json(arguments) if is_text else arguments}
            calls.append({"id": own_id, "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": own_id, "content": "result", **self.result_fields})
        return self._shows([_ASKING, _ANSWERING | {"tool_calls": calls}, *results], texts or values)

    def with_result(self, **fields: str) -> str:
        """The prompt after one call and its result. Empty if the template refuses it."""
        call = {"id": _SHORT_ID, "type": "function", "function": {"name": "probed_call", "arguments": {}}}
        result = {"role": "tool", "tool_call_id": _SHORT_ID, "content": "probed result"} | self.result_fields | fields
        return self._try([_ASKING, _ANSWERING | {"tool_calls": [call]}, result])

    def drops_calls(self) -> bool:
        """Whether it shows the tools, and a turn with a call looks like one without."""
        call = {"id": _LONG_ID, "type": "function", "function": {"name": "probed_call", "arguments": {}}}
        plain, calling = (self._try([_ASKING, _ANSWERING | extra]) for extra in ({}, {"tool_calls": [call]}))
        return "probed_tool" in plain and calling == plain

    def _shows(self, messages: list[Message], texts: list[str]) -> bool:
        rendered = self._try(messages)
        return bool(rendered) and all(text in rendered for text in texts)

    def _try(self, messages: list[Message]) -> str:
        try:
            return self._render(messages, self._tools)
        except RequestError:
            return ""


def _call_limits(probe: _Probe) -> dict[str, Any]:
    for is_text in (False, True):
        for call_id in (_LONG_ID, _SHORT_ID):
            if probe.shows_calls(1, call_id, is_text):
                return {
                    "needs_text_arguments": is_text,
                    "needs_short_ids": call_id == _SHORT_ID,
                    "needs_single_calls": not probe.shows_calls(2, call_id, is_text),
                    "numbers_calls_by_message": probe.shows_calls(1, call_id, is_text, ["functions.probed_call:0"]),
                }
    return {"drops_calls": probe.drops_calls()}
