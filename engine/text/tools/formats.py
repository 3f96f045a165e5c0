"""How each family writes a tool call. White space may stand between any two parts."""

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
    """After an opener come JSON objects with a name and arguments, or a name and then its arguments."""

    openers: tuple[str, ...]
    closers: tuple[str, ...] = ()  # in order; a model may leave any out, and so for the next two
    before_name: tuple[str, ...] = ()
    after_name: tuple[str, ...] = ()
    tags: Tags | None = None
    wrappers: tuple[str, ...] = ()  # dropped wherever they stand
    bare_start: str = ""  # a reply that begins with this may be calls, without an opener
    id_length: int | None = None  # for a chat template that insists on one

    @property
    def markers(self) -> list[str]:
        tags = [*self.tags[:3], *dict(self.tags.value_starts)] if self.tags else []
        return [*self.openers, *self.closers, *self.before_name, *self.after_name, *self.wrappers, *tags]


_HERMES = ToolFormat(("<tool_call>",), ("</tool_call>",))
_GLM = _HERMES._replace(tags=Tags("<arg_key>", "</arg_key>", "</arg_value>", (("<arg_value>", None),)))
# DeepSeek's markers are spelt with full-width bars.
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_DSML = f"{_BAR}DSML{_BAR}"


def _deepseek(words: str) -> str:
    return f"<{_BAR}{words.replace(' ', '▁')}{_BAR}>"


FORMATS = {
    "deepseek_v3": ToolFormat(
        openers=(_deepseek("tool call begin"),),
        before_name=("function", _deepseek("tool sep")),
        after_name=("```json",),
        closers=("```", _deepseek("tool call end")),
        wrappers=(_deepseek("tool calls begin"), _deepseek("tool calls end")),
    ),
    "deepseek_v32": ToolFormat(
        openers=(f'<{_DSML}invoke name="',),
        after_name=('">',),
        tags=Tags(
            f'<{_DSML}parameter name="',
            '"',
            f"</{_DSML}parameter>",
            (('string="true">', True), ('string="false">', False)),
        ),
        closers=(f"</{_DSML}invoke>",),
        wrappers=(f"<{_DSML}function_calls>", f"</{_DSML}function_calls>"),
    ),
    "ernie45": _HERMES._replace(wrappers=("<response>", "</response>")),
    "glm45": _GLM,
    "glm47": _GLM,
    "granite": ToolFormat(("<|tool_call|>", "<tool_call>"), bare_start="["),
    "hermes": _HERMES,
    "llama3_json": ToolFormat(("<|python_tag|>",), bare_start="{"),
    "longcat": ToolFormat(("<longcat_tool_call>",), ("</longcat_tool_call>",)),
    "mistral": ToolFormat(("[TOOL_CALLS]",), after_name=("[ARGS]",), id_length=9),
    "qwen3_coder": ToolFormat(
        openers=("<tool_call>", "<function="),
        before_name=("<function=",),
        after_name=(">",),
        tags=Tags("<parameter=", ">", "</parameter>", pads_with_newlines=True),
        closers=("</function>", "</tool_call>"),
    ),
}
FORMATS["qwen3_xml"] = FORMATS["qwen3_coder"]
# What a grammar makes any model write.
ENFORCED = ToolFormat((), bare_start="[")
