"""How many seeded answers keep their tokens at every batch size and depth, in bfloat16 with random weights.

`suffix` drafts. Its first run has seen no answer, so nearly all drafts are rejected; later ones are mostly accepted.
"""

import argparse
import random

from gpu_targets import OUTPUT_TOKENS, PROMPT_TOKENS, SHAPES, Body, Engine, bodies

BATCH = 64
DEPTHS_AND_BATCHES = ((5, BATCH), (2, BATCH), (5, 1), (2, 1), (0, 1))


def compare(options: Body, asked: list[Body], runs: tuple[tuple[int, int], ...]) -> None:
    engine = Engine(options)

    def tokens(depth: int, batch: int) -> list[list[int]]:
        each = [body | {"speculation": {"max_draft_tokens": depth}} for body in asked]
        return [reply.token_ids for reply in engine.run(each, [batch] * len(asked))]

    expected = tokens(0, BATCH)
    for depth, batch in runs:
        drafts, accepted = engine.count("draft_tokens"), engine.count("accepted_tokens")
        equal = sum(map(list.__eq__, tokens(depth, batch), expected))
        drafts, accepted = engine.count("draft_tokens") - drafts, engine.count("accepted_tokens") - accepted
        print(
            f"batch_invariant {options['batch_invariant']}, depth {depth}, batch {batch}: {equal} of {len(asked)} "
            f"equal; {accepted:.0f} of {drafts:.0f} drafts accepted",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="llama-3.1-8b", choices=sorted(each.name for each in SHAPES.iterdir()))
    parser.add_argument("--layers", type=int, help="to cut the shape to")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any will do")
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=OUTPUT_TOKENS, help="in each answer")
    args = parser.parse_args()
    random.seed(0)
    fields = {"temperature": 1, "max_tokens": args.tokens}
    asked = [bodies(1, random.randint(8, PROMPT_TOKENS), seed=seed, **fields)[0] for seed in range(args.requests)]
    drafter = {"method": "suffix", "num_speculative_tokens": 5, "suffix_decoding_max_spec_factor": 5}
    options = {
        "model": str(SHAPES / args.shape),
        "hf_overrides": {"num_hidden_layers": args.layers} if args.layers else {},
        "load_format": "dummy",
        "tokenizer": args.tokenizer,
        "max_model_len": PROMPT_TOKENS + max(32, args.tokens),
        "max_num_seqs": BATCH,
        "enable_prefix_caching": False,
        "speculative_config": drafter | {"enable_adaptive_verification": False},
    }
    compare(options | {"batch_invariant": False}, asked, DEPTHS_AND_BATCHES[:1])
    compare(options | {"batch_invariant": True}, asked, DEPTHS_AND_BATCHES)


if __name__ == "__main__":
    main()
