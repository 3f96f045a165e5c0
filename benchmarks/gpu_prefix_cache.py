"""The first token of a conversation's last turn, with the prefix cache and without. The weights are random."""

import argparse
import random
import statistics

from gpu_targets import SHAPES, Engine, first_token_ms

TURNS, REPLY_TOKENS, SHORT_TURN = 20, 32, 200


def last_turn_ms(engine: Engine, length: int, last_turn: int) -> tuple[float, float]:
    """After the turns before it, and as a new conversation. The last turn adds `last_turn` tokens."""

    def turn_ms(prompt: list[int]) -> float:
        body = {"prompt": prompt, "max_tokens": REPLY_TOKENS, "temperature": 0, "ignore_eos": True}
        return first_token_ms(engine.run([body], [1]))

    tokens, others = (random.choices(range(1000, 40_000), k=length) for _ in range(2))
    for turn in range(1, TURNS):
        turn_ms(tokens[: (length - last_turn) * turn // (TURNS - 1)])
    return turn_ms(tokens), turn_ms(others)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=str(SHAPES / "qwen3-next-cut"), help="a folder with a config.json")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any will do")
    parser.add_argument("--length", type=int, default=30_000, help="of the last turn's prompt")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    random.seed(0)
    options = {"model": args.model, "tokenizer": args.tokenizer, "load_format": "dummy", "max_num_seqs": 8}
    engine = Engine(options | {"max_model_len": args.length + 768})
    for last_turn in (args.length // TURNS, SHORT_TURN):
        times_ms = [last_turn_ms(engine, args.length, last_turn) for _ in range(args.repeats)]
        warm_ms, cold_ms = map(statistics.median, zip(*times_ms, strict=True))
        print(f"{last_turn} new tokens: {warm_ms:.1f} ms, and {cold_ms:.1f} cold: {cold_ms / warm_ms:.1f} times sooner")


if __name__ == "__main__":
    main()
