"""Steps speculators' EAGLE3 model, loader, loss and optimisers on a CPU, where `speculators train` does not run.

It takes that command's flags for the model, the data and the optimiser, and saves the head at --save-path.
"""

import argparse
import itertools
import json
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from datasets import load_from_disk
from speculators import Eagle3DraftModel
from speculators.models.eagle3.data import shift_batch
from speculators.train.cli import build_draft_model, parse_vocab_mappings, set_seed
from speculators.train.config import TrainConfig
from speculators.train.data import ArrowDataset, CollateFn
from speculators.train.distributed_batch_sampler import MultipackDistributedBatchSamplerV2
from speculators.train.optimizers import build_optimizers
from speculators.train.vocab_mapping import save_token_frequency_distribution

WARM_UP_SHARE = 0.03
REPORT_STEPS = 50


def read_settings(flags: list[str]) -> argparse.Namespace:
    for_cpu = ["--draft-attn-impl", "sdpa", "--loss-implementation", "eager"]
    # Where a CPU only imitates bfloat16, its matmuls take three times as long.
    for_cpu += ["--hidden-states-dtype", "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"]
    settings = argparse.Namespace(**TrainConfig.resolve([*for_cpu, *flags]).flatten())
    captured = json.loads(Path(settings.data_path, "capture.json").read_text())["contents"]
    # speculators numbers a state by the layer that it enters.
    settings.target_layer_ids = [layer + 1 for layer in captured["eagle3_layers_to_capture"] if layer >= 0]
    return settings


def batches_of(settings: argparse.Namespace, hidden_size: int, dtype: torch.dtype) -> Any:
    length = settings.total_seq_len
    data = ArrowDataset(length, settings.data_path, on_missing="raise")
    sampler = MultipackDistributedBatchSamplerV2(length, data.approx_lengths, 1, 0, seed=settings.seed)
    collate = CollateFn(length, hidden_size, len(settings.target_layer_ids), dtype, shift_batch)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from ((epoch, collate([data[int(row)] for row in rows])) for rows in sampler)


def train(model: Any, settings: argparse.Namespace, duration_s: float) -> None:
    settings.muon_lr = settings.muon_lr or settings.lr
    optimisers, dtype = build_optimizers(model, settings), getattr(torch, settings.hidden_states_dtype)
    groups = [(group, group["lr"]) for each in optimisers for group in each.param_groups]
    loss_options, _ = model.get_trainer_kwargs(**vars(settings))
    began_s, sums = time.monotonic(), Counter()
    for step, (epoch, batch) in enumerate(batches_of(settings, model.hidden_size, dtype), 1):
        if (share := (time.monotonic() - began_s) / duration_s) >= 1:
            return
        for group, rate in groups:
            group["lr"] = rate * min(share / WARM_UP_SHARE, 1 - share)
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            _, loss, metrics = model(**batch, **loss_options)
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimiser in optimisers:
            optimiser.step()
        sums.update({name: float(value) for name, value in metrics.items()})
        if step % REPORT_STEPS == 0:
            mean_loss, right = (sums[f"{name}_sum"] / sums[f"{name}_total"] for name in ("loss", "full_acc_0"))
            print(f"{share:4.0%} epoch {epoch} step {step}: loss {mean_loss:.2f}, first draft {right:.1%}", flush=True)
            sums.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, required=True, help="how long to train")
    own, flags = parser.parse_known_args()
    settings = read_settings(flags)
    set_seed(settings.seed)
    save_token_frequency_distribution(load_from_disk(settings.data_path), Path(settings.data_path, "token_freq.pt"))
    d2t, t2d, vocab_size = parse_vocab_mappings(settings)
    model = build_draft_model(settings, Eagle3DraftModel, t2d, d2t, vocab_size).float()
    train(model, settings, 60 * own.minutes)
    model.to(torch.bfloat16).save_pretrained(settings.save_path)


if __name__ == "__main__":
    main()
