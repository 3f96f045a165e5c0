"""What a conversation's own blocks say about the tools and the messages that the model sees."""

from collections import Counter
from collections.abc import Iterator, Sequence
from copy import copy

from ....engine.requests.errors import RequestError
from .blocks import Block, Compaction, Message, Text, ToolChange, ToolReference, ToolResult, ToolUse
from .tools import ServerTool, Tool


def _blocks_of(messages: Sequence[Message]) -> Iterator[Block]:
    for message in messages:
        for block in message.blocks:
            yield block
            if isinstance(block, ToolResult):
                yield from block.content or ()
            elif isinstance(block, Compaction):
                yield from block.tool_changes or ()


def shown_tools(declared: Sequence[Tool | ServerTool], messages: Sequence[Message], chosen: str | None) -> list[Tool]:
    """Those in effect at the conversation's end. A deferred one waits until something names it."""
    own = [tool for tool in declared if isinstance(tool, Tool)]
    if repeated := [name for name, count in Counter(tool.name for tool in own).items() if count > 1]:
        raise RequestError(f"tools: two are named {repeated[0]!r}. Rename one.", "tools")
    foreign = [tool for tool in declared if isinstance(tool, ServerTool)]
    # This is how Claude Code has the web searched, and the model would make up the results.
    if foreign and not own:
        raise RequestError(f"tools: only Anthropic can run {foreign[0].kind!r}, and there is no other tool.", "tools")
    tools, loaded, removed = {tool.name: tool for tool in own}, {chosen}, set[str | None]()
    for block in _blocks_of(messages):
        if isinstance(block, ToolReference | ToolUse):
            loaded.add(block.name if isinstance(block, ToolUse) else block.tool_name)
        elif isinstance(block, ToolChange):
            name = block.tool.name if block.tool.type == "tool_reference" else None
            if isinstance(defined := block.tool.definition, Tool):
                name, tools[defined.name] = defined.name, defined
            loaded.add(name)
            (removed.add if block.type == "tool_removal" else removed.discard)(name)
    present = [tool for name, tool in tools.items() if name not in removed]
    # Without a search that the client runs, nothing could load one.
    if any(tool.is_search for tool in foreign) or all(tool.defer_loading for tool in own):
        return present
    return [tool for tool in present if not tool.defer_loading or tool.name in loaded]


def with_blocks(message: Message, blocks: list[Block]) -> Message:
    changed = copy(message)
    changed.content = blocks
    return changed


def shown_messages(messages: Sequence[Message]) -> list[Message]:
    """Without those that a summary stands for, or that were meant only for an earlier turn."""
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    shown: list[Message] = []
    for index, message in enumerate(messages):
        if message.role == "system" and message.clear_at == "next_user_message" and index < last_user:
            continue
        summaries = [
            (n, each) for n, each in enumerate(message.blocks) if isinstance(each, Compaction) and each.content
        ]
        if summaries:
            position, summary = summaries[-1]
            shown = [Message("user", [Text("text", summary.content or "")])]
            if rest := message.blocks[position + 1 :]:
                shown.append(with_blocks(message, rest))
        else:
            shown.append(message)
    return shown


def effort_of(messages: Sequence[Message]) -> str | None:
    """The last that a system message has set."""
    return next(filter(None, (each.output_config.effort for each in reversed(messages) if each.output_config)), None)
