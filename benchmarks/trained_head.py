"""A trained EAGLE3 head on unseen prompts: its acceptance when served, and its drafts beside its trainer's."""

import argparse
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness import draft_counts, serving

from outrider.engine import LLM, SamplingParams
from outrider.engine.config.parallel import TARGET, ActorId

MAX_TOKENS, CONTEXT, LONGEST_PROMPT_CHARS = 128, 1024, 1000


def read_chats(path: Path, count: int) -> list[list[dict[str, str]]]:
    """Evenly spaced, from lines with a `prompt` or with Spec-Bench's `turns`."""
    records = map(json.loads, path.read_text().splitlines())
    texts = [text for each in records if len(text := each.get("prompt") or each["turns"][0]) <= LONGEST_PROMPT_CHARS]
    places = sorted({index * len(texts) // count for index in range(count)})
    return [[{"role": "user", "content": texts[place]}] for place in places]


def measure_served(model: str, speculation: dict[str, Any], chats: dict[Path, list[Any]]) -> None:
    with serving(model, max_model_len=CONTEXT, speculative_config=speculation) as client:

        def answer(messages: Any, temperature: float) -> None:
            body = {"messages": messages, "max_tokens": MAX_TOKENS, "seed": 0, "temperature": temperature}
            client.post("/v1/chat/completions", json=body).raise_for_status()

        for path, batch in chats.items():
            for temperature in (0, 0.6):
                before = draft_counts(client)
                with ThreadPoolExecutor(32) as pool:
                    list(pool.map(answer, batch, [temperature] * len(batch)))
                drafts, accepted = (now - then for now, then in zip(draft_counts(client), before, strict=True))
                print(
                    f"{path.name}, {len(batch)} prompts, temperature {temperature}: length {1 + accepted / drafts:.2f}"
                )


def first_drafts(model: str, speculation: dict[str, Any], chats: list[Any]) -> list[dict[str, Any]]:
    """Each text, with (the newest token's position, the draft that followed it). No public interface shows drafts."""
    llm = LLM(model, device="cpu", max_model_len=CONTEXT, speculative_config=speculation)
    rank: Any = llm._engine.roles[ActorId(TARGET)]
    settle, seen = rank._record_drafts, {}

    def note(plan: Any, drafts: list[list[int]]) -> None:
        for entry, tokens in zip(plan.entries, drafts, strict=True):
            new_request, position = (
                rank._new_requests.get(entry.request_index),
                int(rank._runner.request_state.progress.next_position[entry.request_index]),
            )
            if tokens:
                seen.setdefault(tuple(new_request.token_ids[: new_request.num_prompt_tokens]), []).append(
                    (position, tokens[0])
                )
        settle(plan, drafts)

    rank._record_drafts = note
    return [
        {
            "tokens": each.prompt_token_ids + each.outputs[0].token_ids,
            "drafts": seen.pop(tuple(each.prompt_token_ids), []),
        }
        for each in llm.chat(chats, SamplingParams(temperature=0, max_tokens=MAX_TOKENS))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as examples/train_head/run.sh left it")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--more-prompts", type=Path, nargs="*", default=[], help="such as Spec-Bench's file")
    parser.add_argument("--count", type=int, default=32, help="prompts from each file")
    parser.add_argument("--depth", type=int, default=3)
    args = parser.parse_args()
    head = str(args.folder.resolve() / "head")
    speculation = {"model": head, "num_speculative_tokens": args.depth, "enable_adaptive_verification": False}
    chats = {path: read_chats(path, args.count) for path in (args.folder / "held_out.jsonl", *args.more_prompts)}
    measure_served(args.model, speculation, chats)
    texts = first_drafts(args.model, speculation, [chat for batch in chats.values() for chat in batch[::2]])
    command = [args.folder / "trainer/bin/python", Path(__file__).with_name("trainer_drafts.py"), args.model, head]
    subprocess.run(command, input=json.dumps(texts), text=True, check=True)


if __name__ == "__main__":
    main()
