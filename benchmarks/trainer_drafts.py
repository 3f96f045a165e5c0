"""For trained_head.py, in the trainer's environment: how often speculators' own model makes the same drafts."""

import json
import sys

import torch
from speculators import Eagle3DraftModel, Eagle3SpeculatorConfig
from transformers import AutoModel


@torch.no_grad()
def main(model: str, folder: str) -> None:
    config = Eagle3SpeculatorConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    head = Eagle3DraftModel.from_pretrained(folder, config=config).float().eval()
    target, matches = AutoModel.from_pretrained(model, dtype=torch.float32), []
    for text in json.load(sys.stdin):
        tokens = torch.tensor([text["tokens"]])
        states = target(tokens[:, :-1], output_hidden_states=True).hidden_states
        joined = torch.cat([states[layer] for layer in head.target_layer_ids], -1)
        [[drafts]] = head(joined, tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=1)
        theirs = (drafts + head.d2t[drafts]).tolist()
        matches += [theirs[position - 1] == ours for position, ours in text["drafts"]]
    print(f"first drafts equal to the trainer's: {sum(matches)} of {len(matches)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
