"""How fast a rank reads a checkpoint of many tensors, beside the disk's own rate. The page cache is emptied each time.

    python benchmarks/loading.py FOLDER [--layers 78] [--tensor-kib 256] [--device cuda]

It writes a Qwen3-MoE checkpoint of random bytes to FOLDER, unless one is there. A load reads the headers, checks them,
and brings every tensor to the device in the model's order. The tensors are dropped, so it needs little memory.
"""

import argparse
import json
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file

from outrider.engine.config.options import parse_options
from outrider.engine.startup.sources import read_model
from outrider.models import decoder
from outrider.models.parallel.sharding import UNSHARDED
from outrider.models.parallel.state import ParallelState
from outrider.models.spec import ModelSpec

EXPERTS, FILES, HIDDEN = 256, 142, 512
BLOCK_BYTES = 16 * 2**20


def prepare(folder: Path, num_layers: int, tensor_kib: int) -> ModelSpec:
    is_new = not (folder / "config.json").exists()
    if is_new:
        sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": tensor_kib * 512 // HIDDEN, "vocab_size": 1024}
        counts = {"num_hidden_layers": num_layers, "num_experts": EXPERTS, "num_attention_heads": 4, "head_dim": 128}
        family = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(family | sizes | counts))
    _, spec = read_model(parse_options({"model": str(folder)}), str(folder), folder, {})
    shapes = list(decoder.weight_shapes(spec).items())
    noise = torch.randn(2**24).bfloat16()
    for number in range(FILES) if is_new else ():
        own = shapes[len(shapes) * number // FILES : len(shapes) * (number + 1) // FILES]
        tensors = {name: noise[: torch.Size(shape).numel()].view(shape).clone() for name, shape in own}
        save_file(tensors, folder / f"model-{number + 1:05}-of-{FILES:05}.safetensors")
    os.sync()
    return spec


def evict(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(path: Path) -> None:
    buffer = bytearray(BLOCK_BYTES)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def read_files(paths: list[Path], num_threads: int) -> None:
    with ThreadPoolExecutor(num_threads) as threads:
        list(threads.map(read_through, paths))


def load(spec: ModelSpec, folder: Path, device: torch.device) -> None:
    weights = decoder.open_weights(spec, folder, torch.bfloat16, device, ParallelState())
    reads = decoder._record(spec, UNSHARDED).reads
    with weights.reading_ahead(reads):
        for read in reads:
            weights.take(read.name, part=read.part)
    torch.zeros(1, device=device).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=78)
    parser.add_argument("--tensor-kib", type=int, default=256)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    spec, paths = prepare(args.folder, args.layers, args.tensor_kib), sorted(args.folder.glob("*.safetensors"))
    size_gb = sum(path.stat().st_size for path in paths) / 1e9
    print(f"{len(decoder.weight_shapes(spec))} tensors in {len(paths)} files, {size_gb:.1f} GB")
    ways = {
        "disk, 1 thread": lambda: read_files(paths, 1),
        "disk, 8 threads": lambda: read_files(paths, 8),
        "load": lambda: load(spec, args.folder, args.device),
    }
    rates: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(args.repeats):
        for name, work in ways.items():
            evict(paths)
            began_s = time.perf_counter()
            work()
            rates[name].append(size_gb / (time.perf_counter() - began_s))
    medians = {name: statistics.median(each) for name, each in rates.items()}
    for name, each in rates.items():
        print(f"{name}: {medians[name]:.2f} GB/s ({min(each):.2f} to {max(each):.2f})")
    print(f"load over the better disk rate: {medians.pop('load') / max(medians.values()):.2f}")


if __name__ == "__main__":
    main()
