"""The tool parsers' table: how each family writes a tool call. White space may stand between any two parts."""

from typing import NamedTuple


class Tags(NamedTuple):
    """Arguments that are written one by one, in place of a JSON object."""

    key_start: str
    key_end: str
    value_end: str
    # Each with whether text follows, or JSON. With None, the tool's schema tells.
    value_starts: tuple[tuple[str, bool | None], ...] = ()
    pads_with_newlines: bool = False


class ToolFormat(NamedTuple):
    """After an opener, the parser takes either form: `{"name": "f", "arguments": {…}}`, or `f {…}`.

    Each of `closers`, `before_name` and `after_name` lists markers in their order. A model may leave any of them out.
    """

    openers: tuple[str, ...]  # any one of them starts a call
    closers: tuple[str, ...] = ()
    before_name: tuple[str, ...] = ()
    after_name: tuple[str, ...] = ()
    tags: Tags | None = None
    wrappers: tuple[str, ...] = ()  # around all of a reply's calls; dropped wherever they are
    bare_start: str = ""  # a reply that begins with this may be calls, without an opener
    id_length: int | None = None  # for a chat template that insists on one
    before_id: str = ""  # an id of the model's own may follow the name
    numbers_calls: bool = False  # the name is written as the call's id, functions.NAME:INDEX
    is_python: bool = False  # a list of Python calls takes the place of the JSON objects
    quote: str = ""  # on both sides of each string, in which nothing is escaped; keys then have no quotes

    @property
    def markers(self) -> list[str]:
        tags = [*self.tags[:3], *dict(self.tags.value_starts)] if self.tags else []
        around_name = [*self.before_name, self.before_id, *self.after_name]
        in_arguments = [*tags, self.quote]
        return [each for each in [*self.openers, *self.closers, *around_name, *self.wrappers, *in_arguments] if each]


_HERMES = ToolFormat(("<tool_call>",), ("</tool_call>",))
_GLM = _HERMES._replace(tags=Tags("<arg_key>", "</arg_key>", "</arg_value>", (("<arg_value>", None),)))
_LLAMA = ToolFormat(("<|python_tag|>", "<|python_start|>"), ("<|python_end|>",))
# DeepSeek's markers are spelt with full-width bars.
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_DSML = f"{_BAR}DSML{_BAR}"


def _deepseek(words: str) -> str:
    return f"<{_BAR}{words.replace(' ', '▁')}{_BAR}>"


def _dsml(wrapper: str) -> ToolFormat:
    value_starts = (('string="true">', True), ('string="false">', False))
    return ToolFormat(
        openers=(f'<{_DSML}invoke name="',),
        after_name=('">',),
        tags=Tags(f'<{_DSML}parameter name="', '"', f"</{_DSML}parameter>", value_starts),
        closers=(f"</{_DSML}invoke>",),
        wrappers=(f"<{_DSML}{wrapper}>", f"</{_DSML}{wrapper}>"),
    )


def _qwen(tag: str) -> ToolFormat:
    return ToolFormat(
        openers=(f"<{tag}>", "<function="),
        before_name=("<function=",),
        after_name=(">",),
        tags=Tags("<parameter=", ">", "</parameter>", pads_with_newlines=True),
        closers=("</function>", f"</{tag}>"),
    )


HARMONY_TOOL_PARSER = "openai"
TOOL_PARSERS = {
    # Harmony's calls are messages, which are read from the tokens.
    HARMONY_TOOL_PARSER: ToolFormat(()),
    "deepseek_v3": ToolFormat(
        openers=(_deepseek("tool call begin"),),
        before_name=("function", _deepseek("tool sep")),
        after_name=("```json",),
        closers=("```", _deepseek("tool call end")),
        wrappers=(_deepseek("tool calls begin"), _deepseek("tool calls end")),
    ),
    "deepseek_v31": ToolFormat(
        openers=(_deepseek("tool call begin"),),
        after_name=(_deepseek("tool sep"),),
        closers=(_deepseek("tool call end"),),
        wrappers=(_deepseek("tool calls begin"), _deepseek("tool calls end")),
    ),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "ernie45": _HERMES._replace(wrappers=("<response>", "</response>")),
    "functiongemma": ToolFormat(
        openers=("<start_function_call>",),
        before_name=("call:",),
        closers=("<end_function_call>",),
        wrappers=("<start_function_response>",),  # the model ends its turn with it
        quote="<escape>",
    ),
    "gemma4": ToolFormat(
        openers=("<|tool_call>",),
        before_name=("call:",),
        closers=("<tool_call|>",),
        wrappers=("<|tool_response>",),
        quote='<|"|>',
    ),
    "glm45": _GLM,
    "glm47": _GLM,
    "granite": ToolFormat(("<|tool_call|>", "<tool_call>"), bare_start="["),
    "hermes": _HERMES,
    "kimi_k2": ToolFormat(
        openers=("<|tool_call_begin|>",),
        after_name=("<|tool_call_argument_begin|>",),
        closers=("<|tool_call_end|>",),
        wrappers=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        numbers_calls=True,
    ),
    "llama3_json": _LLAMA._replace(bare_start="{"),
    "longcat": ToolFormat(("<longcat_tool_call>",), ("</longcat_tool_call>",)),
    "mistral": ToolFormat(("[TOOL_CALLS]",), after_name=("[ARGS]",), id_length=9, before_id="[CALL_ID]"),
    "phi4_mini_json": ToolFormat(("functools",)),
    "pythonic": _LLAMA._replace(bare_start="[", is_python=True),
    "qwen3_coder": _qwen("tool_call"),
    "seed_oss": _qwen("seed:tool_call"),
}
_ALIASES = {
    "granite4": "hermes",
    "ling3": "glm47",
    "llama4_json": "llama3_json",
    "llama4_pythonic": "pythonic",
    "qwen3_json": "hermes",
    "qwen3_xml": "qwen3_coder",
    "step3p5": "qwen3_coder",
}
TOOL_PARSERS = dict(sorted((TOOL_PARSERS | {alias: TOOL_PARSERS[name] for alias, name in _ALIASES.items()}).items()))
# What a grammar makes any model write.
ENFORCED = ToolFormat((), bare_start="[")
