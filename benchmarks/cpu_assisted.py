"""Real weights on a CPU: Outrider through Serve against transformers' assisted generation, greedy, in float32.

The two take turns on each prompt. Times run from the request to the last token, so they include the prompt.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from harness import draft_counts, serving, stream_all
from prompt_files import read_first_turns
from transformers import AutoModelForCausalLM, AutoTokenizer


def read_prompts(path: Path, per_task: int) -> list[tuple[str, str]]:
    """The first turn of evenly spaced questions from each task."""
    by_task = read_first_turns(path)
    return [(task, texts[i * len(texts) // per_task]) for task, texts in by_task.items() for i in range(per_task)]


def generate_timed(target: Any, prompt_ids: list[int], max_tokens: int, **how: Any) -> tuple[list[int], float]:
    prompt = torch.tensor([prompt_ids])
    mask, start_s = torch.ones_like(prompt), time.perf_counter()
    output = target.generate(prompt, attention_mask=mask, do_sample=False, max_new_tokens=max_tokens, **how)
    return output[0, len(prompt_ids) :].tolist(), time.perf_counter() - start_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="Spec-Bench's question.jsonl, or part of it")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--per-task", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    target, draft = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (args.model, args.draft)
    )
    fixed = {"num_speculative_tokens": args.depth, "enable_adaptive_verification": False}
    speculation = {"model": args.draft, **fixed}
    options = {"device": "cpu", "max_model_len": 2048, "enable_prefix_caching": False}
    options["num_gpu_blocks_override"] = 128  # one request's worth, since both models share this machine
    # For each task: tokens and seconds of Outrider, then of transformers.
    totals: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(4))
    prompts, num_equal = read_prompts(args.prompts, args.per_task), 0
    with serving(args.model, **options, speculative_config=speculation) as client:
        stream_all(client, [{"prompt": [1, 2, 3], "max_tokens": 8, "temperature": 0}])
        generate_timed(target, [1, 2, 3], 8, assistant_model=draft)
        for task, text in prompts:
            chat = [{"role": "user", "content": text}]
            prompt_ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            [ours] = stream_all(client, [{"prompt": prompt_ids, "max_tokens": args.max_tokens, "temperature": 0}])
            our_s = ours.last_s - ours.sent_s
            their_ids, their_s = generate_timed(target, prompt_ids, args.max_tokens, assistant_model=draft)
            num_equal += ours.token_ids == their_ids
            totals[task] += torch.tensor([len(ours.token_ids), our_s, len(their_ids), their_s])
            print(
                f"{task}: {len(prompt_ids)} in, {len(ours.token_ids)} out; Outrider {our_s:.1f} s "
                f"(first token {ours.first_s - ours.sent_s:.1f} s), transformers {their_s:.1f} s",
                flush=True,
            )
        drafts, accepted = draft_counts(client)

    totals["all"] = torch.stack(list(totals.values())).sum(0)
    print(f"\n{'tokens a second':<16}{'Outrider':>10}{'transformers':>14}{'ratio':>8}")
    for task, (our_tokens, our_s, their_tokens, their_total_s) in totals.items():
        our_rate, their_rate = our_tokens / our_s, their_tokens / their_total_s
        print(f"{task:<16}{our_rate:>10.2f}{their_rate:>14.2f}{our_rate / their_rate:>8.2f}")
    print(f"Equal outputs: {num_equal} of {len(prompts)}. Acceptance length: {1 + accepted / drafts:.2f}.")


if __name__ == "__main__":
    main()
