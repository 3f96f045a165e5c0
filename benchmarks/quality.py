"""GSM8K through lm-eval against a running server, with speculation off and on. Run it in `make tools`' environment."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import lm_eval
import requests
import yaml
from lm_eval.tasks import TaskManager

PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.3, "presence_penalty": 0.3}
SETTINGS = {
    "greedy": {"temperature": 0.0},
    "penalties": {"temperature": 0.0, **PENALTIES},
    "top-p with penalties": {"temperature": 0.7, "top_p": 0.9, **PENALTIES},
    "top_k 1": {"temperature": 1.0, "top_k": 1},
}
# lm-eval's filter that takes an answer's last number, and what it gives if there is none.
LAST_NUMBER, INVALID = "flexible-extract", "[invalid]"
DRAFTED, ACCEPTED = "vllm:spec_decode_num_drafts_total", "vllm:spec_decode_num_accepted_tokens_total"


class Run(NamedTuple):
    texts: list[str]
    num_right: int
    num_invalid: int
    drafted_steps: float
    accepted: float


def get(url: str) -> requests.Response:
    headers = {"Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY', 'none')}"}
    reply = requests.get(url, headers=headers, timeout=60)
    reply.raise_for_status()
    return reply


def draft_counts(url: str) -> list[float]:
    lines = get(f"{url}/metrics").text.splitlines()
    return [
        sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{")) for name in (DRAFTED, ACCEPTED)
    ]


def own_task(questions: Path, folder: Path) -> tuple[TaskManager, bool]:
    """lm-eval's GSM8K on other questions, without examples. Also tells whether all of them have answers."""
    rows = [json.loads(line) for line in questions.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    rows = [row for row in rows if row.get("category", "math_reasoning") == "math_reasoning"]
    if not rows:
        sys.exit(f"{questions} has no arithmetic questions.")
    with (folder / "questions.jsonl").open("w") as file:
        for row in rows:
            question = row["question"] if "question" in row else row["turns"][0]
            print(json.dumps({"question": question, "answer": str(row.get("answer", "#### none"))}), file=file)
    task = {"include": str(Path(lm_eval.__file__).parent / "tasks/gsm8k/gsm8k.yaml"), "num_fewshot": 0}
    task |= {"dataset_path": "json", "dataset_name": None, "training_split": None, "fewshot_split": None}
    task |= {"task": "gsm8k", "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}}}
    (folder / "gsm8k.yaml").write_text(yaml.safe_dump(task))
    return TaskManager(include_path=str(folder), include_defaults=False), all("answer" in row for row in rows)


def evaluate(args: argparse.Namespace, tasks: TaskManager, fields: dict[str, Any]) -> Run:
    before, model = draft_counts(args.url), get(f"{args.url}/v1/models").json()["data"][0]["id"]
    client = {"model": model, "base_url": f"{args.url}/v1/chat/completions", "num_concurrent": args.concurrency}
    results = lm_eval.simple_evaluate(
        "local-chat-completions",
        client | {"timeout": 3600, "seed": args.seed},
        ["gsm8k"],
        task_manager=tasks,
        limit=args.limit,
        apply_chat_template=True,
        gen_kwargs={**fields, "do_sample": fields["temperature"] > 0, "max_gen_toks": args.max_tokens},
        bootstrap_iters=0,
    )
    samples = sorted(results["samples"]["gsm8k"], key=lambda each: each["doc_id"])
    samples = [each for each in samples if each["filter"] == LAST_NUMBER]
    return Run(
        [each["resps"][0][0] for each in samples],
        sum(int(each["exact_match"]) for each in samples),
        sum(each["filtered_resps"][0] == INVALID for each in samples),
        *(now - then for now, then in zip(draft_counts(args.url), before, strict=True)),
    )


def compare(off: Run, on: Run, has_answers: bool) -> dict[str, Any]:
    if off.drafted_steps:
        sys.exit("The server drafted while speculation was off. Does it have other clients?")
    return {
        "questions": len(off.texts),
        "accuracy": [round(run.num_right / len(run.texts), 4) for run in (off, on)] if has_answers else None,
        "invalid": [off.num_invalid, on.num_invalid],
        "differing": sum(one != other for one, other in zip(off.texts, on.texts, strict=True)),
        "acceptance_length": round(1 + on.accepted / on.drafted_steps, 2) if on.drafted_steps else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", type=lambda url: url.rstrip("/"), help="of a server with a drafter and no other clients")
    parser.add_argument("--questions", type=Path, help="JSON lines of GSM8K or Spec-Bench (default: download GSM8K)")
    parser.add_argument("--limit", type=int, help="the first so many questions")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--seed", type=int, default=7)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tasks, has_answers = own_task(args.questions, Path(folder)) if args.questions else (TaskManager(), True)
        for name, fields in SETTINGS.items():
            off = evaluate(args, tasks, fields | {"speculation": {"max_draft_tokens": 0}})
            print(json.dumps({"setting": name, **compare(off, evaluate(args, tasks, fields), has_answers)}), flush=True)


if __name__ == "__main__":
    main()
