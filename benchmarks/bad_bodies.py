"""What it costs an ingress to refuse the largest bad bodies, and to read large valid ones. Needs Linux, and no model.

    python benchmarks/bad_bodies.py [--capped] [NAME ...]

Each body is parsed and translated in a child process, on a thread beside an event loop, as in a server. A line gives
the CPU time, the peak memory with the body's own bytes, and the most CPU time between two turns of the loop.
"""

import argparse
import asyncio
import gc
import io
import multiprocessing
import re
import resource
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from outrider.deploy.api.messages.body import CountTokensBody, MessagesBody
from outrider.deploy.api.openai.protocol import BatchChatBody, ChatBody, CompletionBody
from outrider.deploy.api.responses.body import ResponsesBody
from outrider.deploy.api.server.bodies import MAX_BODY_BYTES, parse_body
from outrider.deploy.api.tokens.tokenizer_routes import DetokenizeBody, TokenizeBody
from outrider.engine.requests.errors import RequestError
from outrider.engine.requests.json_budget import MAX_PARSED_BYTES, JsonBudget

MIB = 2**20
USER = '{"role":"user","content":"#"}'
HI = '"messages":[{"role":"user","content":"hi"}]'
CALL = '{"messages":[{"role":"assistant","tool_calls":[{"function":{"name":"f","arguments":'
TOOL = "{" + HI + ',"tool_choice":"required","tools":[{"function":{"name":"f","parameters":'
TURN = (
    '{"role":"assistant","content":"Next.","tool_calls":[{"id":"call_#","type":"function","function":{"name":"read",'
    r'"arguments":"{\"path\":\"src/#.py\"}"}}]},{"role":"tool","tool_call_id":"call_#","content":"'
    + "code " * 40
    + '"},'
)
BLOCKS = (
    '{"role":"assistant","content":[{"type":"text","text":"Next."},{"type":"tool_use","id":"#","name":"read","input":'
    '{"path":"#.py"}}]},{"role":"user","content":[{"type":"tool_result","tool_use_id":"#","content":"code #"}]},'
)
# What stands between « and » is repeated, with a new number for each #.
BAD = {
    "floats": (CompletionBody, '{"prompt":[«0.5,»0.5]}'),
    "ids, the last one bad": (CompletionBody, '{"prompt":[«1000,»0.5]}'),
    "ids, another field bad": (CompletionBody, '{"prompt":[«1000,»1],"n":0}'),
    "ids, cut short": (CompletionBody, '{"prompt":[«1000,»'),
    "many prompts": (CompletionBody, '{"prompt":[«[1],»[1]]}'),
    "deep": (CompletionBody, '{"prompt":«[»'),
    "many deep": (CompletionBody, '{"prompt":[«' + "[" * 190 + "]" * 190 + ",»1]}"),
    "one huge number": (CompletionBody, '{"prompt":"a","seed":«9»}'),
    "huge numbers": (CompletionBody, '{"prompt":[«' + "9" * 4000 + ',»1],"n":0}'),
    "long numbers": (CompletionBody, '{"prompt":[«' + "9" * 18 + ',»1],"n":0}'),
    "text": (CompletionBody, '{"prompt":"«a»","n":0}'),
    "text, cut short": (CompletionBody, '{"prompt":"«a»'),
    "text and an emoji": (CompletionBody, r'{"prompt":"\n€«a»🙂","n":0}'),
    "text and an escaped emoji": (CompletionBody, r'{"prompt":"«a»\ud83d\ude42","n":0}'),
    "text and an escape": (CompletionBody, r'{"prompt":"«a»\n","n":0}'),
    "text and a euro sign": (CompletionBody, r'{"prompt":"«a»€\n","n":0}'),
    "text after a byte order mark": (CompletionBody, "\ufeff" + r'{"prompt":"«a»\n","n":0}'),
    "escaped quotes": (CompletionBody, r'{"prompt":"«\"»","n":0}'),
    "escaped backslashes": (CompletionBody, r'{"prompt":"«\\»","n":0}'),
    "escaped letters": (CompletionBody, r'{"prompt":"«\u0061»","n":0}'),
    "text for a number": (CompletionBody, '{"prompt":"a","top_p":"«1_»"}'),
    "wide text for a name": (CompletionBody, '{"prompt":"a","response_format":{"type":"«a»🙂"}}'),
    "spaces": (CompletionBody, "{« »}"),
    "unknown keys": (CompletionBody, '{«"k#":0,»"n":0}'),
    "a huge key": (CompletionBody, '{"«a»":0}'),
    "a host": (CompletionBody, '{"prompt":"a","kv_transfer_params":{"remote_host":"«.»"}}'),
    "biases": (CompletionBody, '{"prompt":"a","logit_bias":{«"#":101,»"0":0}}'),
    "a huge bias key": (CompletionBody, '{"prompt":"a","logit_bias":{"«a»":0}}'),
    "allowed ids": (CompletionBody, '{"prompt":"a","allowed_token_ids":[«-1,»1]}'),
    "choices": (CompletionBody, '{"prompt":"a","structured_outputs":{"choice":[«"#",»0]}}'),
    "predicted parts": (CompletionBody, '{"prompt":"a","prediction":{"content":[«{"type":"text","text":"#"},»0]}}'),
    "a schema in a string": (CompletionBody, '{"prompt":"a","structured_outputs":{"json":"[«{},»0]"}}'),
    "empty messages": (ChatBody, '{"messages":[«{},»{}]}'),
    "messages, the last one bad": (ChatBody, '{"messages":[«{"role":"assistant"},»{}]}'),
    "a message's keys": (ChatBody, '{"messages":[{«"k#":1000,»"role":"user"}]}'),
    "parts": (ChatBody, '{"messages":[{"role":"user","content":[«{"type":"text","text":"#"},»0]}]}'),
    "calls": (ChatBody, CALL + '""}},«{"function":{"name":"f"}},»0]}]}'),
    "arguments": (ChatBody, CALL + '"[«{},»0]"}}]}]}'),
    "wide arguments": (ChatBody, CALL + '"«a»€"}}]}]}'),
    "escaped arguments": (ChatBody, CALL + r'"[«\u007b}\u002c»0]"}}]}]}'),
    "many arguments": (
        ChatBody,
        CALL + r'""}},«{"function":{"name":"f","arguments":"{\"a\":[' + "[]," * 999 + '0]}"}},»0]}]}',
    ),
    "template variables": (ChatBody, "{" + HI + ',"chat_template_kwargs":{«"k#":[],»"a":0},"n":0}'),
    "a tool's text": (ChatBody, TOOL + '{"title":"«\x7f»"}}}]}'),
    "a tool's values": (ChatBody, TOOL + '{"enum":[«1000,»0]}}}]}'),
    "metadata": (ChatBody, "{" + HI + ',"metadata":{«"k#":0,»"a":0}}'),
    "conversations": (BatchChatBody, '{"messages":[«[' + ",".join([USER] * 100) + "],»0]}"),
    "items": (ResponsesBody, '{"input":[«{"role":"user","content":"#"},»{"role":"user","content":""}],"top_p":2}'),
    "empty items": (ResponsesBody, '{"input":[«{},»{}]}'),
    "thinking items": (
        ResponsesBody,
        '{"input":[«{"type":"reasoning","content":"' + "a" * 400 + '"},»{"type":"reasoning"}],"top_p":2}',
    ),
    "an item's type": (ResponsesBody, '{"input":[{"type":"«a»"}]}'),
    "an item's arguments": (
        ResponsesBody,
        '{"input":[{"type":"function_call","call_id":"","name":"","arguments":"[«{},»0]"}]}',
    ),
    "stop strings": (ResponsesBody, '{"input":"a","stop":[«"#",»"a"]}'),
    "turns": (
        MessagesBody,
        '{"messages":[«{"role":"user","content":"#"},»{"role":"user","content":""}],"max_tokens":1,"top_p":2}',
    ),
    "empty turns": (CountTokensBody, '{"top_p":2,"messages":[«{"role":"user","content":[]},»' + USER + "]}"),
    "assistant items": (
        ResponsesBody,
        '{"top_p":2,"input":[«{"role":"assistant","content":"#"},' + USER + ",»" + USER + "]}",
    ),
    "a block's type": (MessagesBody, '{"messages":[{"role":"user","content":[{"type":[«1000,»0]}]}]}'),
    "blocks": (
        CountTokensBody,
        '{"top_p":2,"messages":[{"role":"user","content":[«{"type":"tool_result","tool_use_id":"#","content":"#"},»'
        '{"type":"text","text":""}]}]}',
    ),
    "messages to tokenize": (TokenizeBody, '{"messages":[«{"role":"user","content":"#"},»{}]}'),
    "arrays to tokenize": (TokenizeBody, '{"messages":[«[],»0]}'),
    "tokens": (DetokenizeBody, '{"tokens":[«-1,»0]}'),
    "tokens, the last one bad": (DetokenizeBody, '{"tokens":[«1000,»-1]}'),
    "tokens as floats": (DetokenizeBody, '{"tokens":[«1e3,»-1]}'),
    "tokens as text": (DetokenizeBody, '{"tokens":[«"' + "9" * 4000 + '",»-1]}'),
}
VALID = {
    "token ids": (CompletionBody, '{"prompt":[«12345, »1]}', 2**20),
    "a batch of token ids": (CompletionBody, '{"prompt":[«[' + "12345, " * 2047 + "1], »[1]]}", 1023),
    "plain text": (CompletionBody, '{"prompt":"«a»"}', 31_000_000),
    "a chat's history": (ChatBody, '{"messages":[«' + TURN + '»{"role":"user","content":"🙂"}]}', 8000),
    "a history in blocks": (CountTokensBody, '{"messages":[«' + BLOCKS + '»{"role":"user","content":"🙂"}]}', 8000),
}


class Case(NamedTuple):
    name: str
    schema: Any
    pattern: str
    count: int


def body_of(pattern: str, count: int) -> bytes:
    head, unit, tail = (each.encode() for each in re.split("[«»]", pattern))
    if b"#" not in unit:
        return b"".join((head, unit * count, tail))
    body, pieces = io.BytesIO(), unit.split(b"#")
    body.write(head)
    for start in range(10**6, 10**6 + count, 1000):
        numbers = range(start, min(start + 1000, 10**6 + count))
        body.write(b"".join((b"%d" % number).join(pieces) for number in numbers))
    body.write(tail)
    return body.getvalue()


def max_repeats(pattern: str) -> set[int]:
    """That a body's size allows, and that reach the parser: within the budget, or too few to be scanned."""

    def spent(raw: bytes) -> int:
        budget = JsonBudget()
        budget.spend(raw)
        return budget.spent_bytes

    few, more = body_of(pattern, 19), body_of(pattern, 38)
    by_size, unscanned = (19 + (size - len(few)) * 19 // (len(more) - len(few)) for size in (MAX_BODY_BYTES, 2**20))
    by_budget = (MAX_PARSED_BYTES - spent(few)) * 19 // (spent(more) - spent(few))
    return {by_size, max(unscanned, min(by_size, by_budget * 999 // 1000))}


def cases() -> Iterator[Case]:
    for name, (schema, pattern) in BAD.items():
        yield from (Case(name, schema, pattern, count) for count in sorted(max_repeats(pattern)))
    yield from (Case(name, *rest) for name, rest in VALID.items())


def answer(schema: Any, raw: bytes) -> str:
    try:
        body = parse_body(schema, raw)
        if isinstance(body, ResponsesBody):
            body.as_chat([])
        elif isinstance(body, CountTokensBody):
            body.as_chat(can_think=True)
        elif isinstance(body, TokenizeBody):
            body.as_chat()
    except RequestError as error:
        return f"refused: {str(error)[:130]}"
    return "accepted"


def status_bytes(name: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) * 1024


async def measure(case: Case, raw: bytes, is_capped: bool) -> None:
    loop, pool = asyncio.get_running_loop(), ThreadPoolExecutor(1)
    await loop.run_in_executor(pool, int)  # the thread's stack is not the body's cost
    # Even without the caps, no case may take the whole machine.
    cpu_s, room_bytes = (1, 4 * MAX_BODY_BYTES) if is_capped else (30, 2048 * MIB)
    limits = {resource.RLIMIT_CPU: cpu_s, resource.RLIMIT_DATA: status_bytes("VmData") - len(raw) + room_bytes}
    for kind, most in (limits | {resource.RLIMIT_CORE: 0}).items():
        resource.setrlimit(kind, (most, most))
    before_bytes, stall_s = status_bytes("RssAnon") - len(raw), 0.0
    start_s = last_s = time.process_time()
    answering = loop.run_in_executor(pool, answer, case.schema, raw)
    while True:
        await asyncio.wait([answering], timeout=0.005)
        stall_s, last_s = max(stall_s, time.process_time() - last_s), time.process_time()
        if answering.done():
            break
    peak_mib = (status_bytes("VmHWM") - status_bytes("RssFile") - before_bytes) / MIB
    outcome = answering.result()
    print(f"{last_s - start_s:6.2f} s {peak_mib:5.0f} MiB {stall_s * 1000:6.0f} ms  {outcome}")
    if (outcome == "accepted") != (case.name in VALID):
        sys.exit(1)


def passes(case: Case, is_capped: bool) -> bool:
    raw = body_of(case.pattern, case.count)
    print(f"{case.name:30}{case.count:11,} times {len(raw) / MIB:5.1f} MiB:", end="", flush=True)
    child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(measure(case, raw, is_capped)))
    child.start()
    child.join()
    if child.exitcode:
        print(f" FAILED with exit code {child.exitcode}", flush=True)
    return not child.exitcode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="of the cases to run; all by default")
    parser.add_argument("--capped", action="store_true", help="fail a case beyond 1 s of CPU time or 128 MiB")
    args = parser.parse_args()
    gc.freeze()  # as an ingress does
    chosen = [case for case in cases() if not args.names or case.name in args.names]
    sys.exit(not min(passes(case, args.capped) for case in chosen))


if __name__ == "__main__":
    main()
