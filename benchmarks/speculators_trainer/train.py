"""Steps speculators' models, loader, losses and optimisers for a given time, on a GPU or else on the CPU.

It takes `speculators train`'s flags for the model, the data and the optimiser, and saves the head at --save-path.
"""

import argparse
import itertools
import json
import time
from pathlib import Path
from typing import Any

import torch
from datasets import load_from_disk
from speculators import SpeculatorModel
from speculators.models.eagle3.data import shift_batch
from speculators.train.cli import build_draft_model, parse_vocab_mappings, set_seed
from speculators.train.config import TrainConfig
from speculators.train.data import ArrowDataset, CollateFn
from speculators.train.distributed_batch_sampler import MultipackDistributedBatchSamplerV2
from speculators.train.optimizers import build_optimizers
from speculators.train.vocab_mapping import save_token_frequency_distribution
from torch.utils.data import DataLoader

WARM_UP_SHARE = 0.03
REPORT_STEPS = 50
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def read_settings(flags: list[str]) -> argparse.Namespace:
    portable = ["--draft-attn-impl", "sdpa", "--loss-implementation", "eager"]
    # Where a CPU only imitates bfloat16, its matmuls take three times as long.
    has_bfloat16 = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()
    portable += ["--hidden-states-dtype", "bfloat16" if has_bfloat16 else "float32"]
    settings = argparse.Namespace(**TrainConfig.resolve([*portable, *flags]).flatten())
    captured = json.loads(Path(settings.data_path, "capture.json").read_text())["contents"]
    # speculators numbers a state by the layer that it enters.
    settings.target_layer_ids = [layer + 1 for layer in captured["eagle3_layers_to_capture"] if layer >= 0]
    return settings


def batches_of(settings: argparse.Namespace, hidden_size: int, dtype: torch.dtype) -> Any:
    length = settings.total_seq_len
    data = ArrowDataset(length, settings.data_path, on_missing="raise")
    sampler = MultipackDistributedBatchSamplerV2(length, data.approx_lengths, 1, 0, seed=settings.seed)
    shift = shift_batch if settings.speculator_type == "eagle3" else None
    collate = CollateFn(length, hidden_size, len(settings.target_layer_ids), dtype, shift)
    loader = DataLoader(data, batch_sampler=sampler, collate_fn=collate, num_workers=4 if DEVICE == "cuda" else 0)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        for batch in loader:
            yield epoch, {name: each.to(DEVICE) for name, each in batch.items() if isinstance(each, torch.Tensor)}


def train(model: Any, settings: argparse.Namespace, duration_s: float) -> None:
    settings.muon_lr = settings.muon_lr or settings.lr
    optimisers, dtype = build_optimizers(model, settings), getattr(torch, settings.hidden_states_dtype)
    groups = [(group, group["lr"]) for each in optimisers for group in each.param_groups]
    loss_options, _ = model.get_trainer_kwargs(**vars(settings))
    began_s, losses = time.monotonic(), []
    for step, (epoch, batch) in enumerate(batches_of(settings, model.hidden_size, dtype), 1):
        if (share := (time.monotonic() - began_s) / duration_s) >= 1:
            return
        for group, rate in groups:
            group["lr"] = rate * min(share / WARM_UP_SHARE, 1 - share)
        with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
            _, loss, _ = model(**batch, **loss_options)
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimiser in optimisers:
            optimiser.step()
        losses.append(loss.detach())
        if step % REPORT_STEPS == 0:
            print(f"{share:4.0%} epoch {epoch} step {step}: loss {torch.stack(losses).mean():.3f}", flush=True)
            losses.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, required=True, help="how long to train")
    own, flags = parser.parse_known_args()
    settings = read_settings(flags)
    set_seed(settings.seed)
    save_token_frequency_distribution(load_from_disk(settings.data_path), Path(settings.data_path, "token_freq.pt"))
    d2t, t2d, vocab_size = parse_vocab_mappings(settings)
    model_class = SpeculatorModel.registry[settings.speculator_type]
    model = build_draft_model(settings, model_class, t2d, d2t, vocab_size).float().to(DEVICE)
    # Beside a GPU speculators compiles its passes, which can take longer than a short run.
    with torch.compiler.set_stance("force_eager"):
        train(model, settings, 60 * own.minutes)
    model.to(torch.bfloat16).save_pretrained(settings.save_path)


if __name__ == "__main__":
    main()
