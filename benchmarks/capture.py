"""What capturing every request costs a server on a GPU, beside the rate of the disk. Random weights."""

import argparse
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from harness import read_metrics, serving

SHAPE = Path(__file__).parent / "shapes" / "llama-3.1-8b"
PROMPT_TOKENS, OUTPUT_TOKENS = 512, 256


def tokens_per_second(client: httpx.Client, streams: int, rounds: int) -> float:
    def one_request(_: int) -> None:
        prompt = random.choices(range(1000, 40_000), k=PROMPT_TOKENS)
        body = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "temperature": 0}
        client.post("/v1/completions", json=body).raise_for_status()

    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(one_request, range(streams)))
        began_s = time.perf_counter()
        list(pool.map(one_request, range(streams * rounds)))
        return streams * rounds * OUTPUT_TOKENS / (time.perf_counter() - began_s)


def disk_bytes_per_second(folder: str) -> float:
    chunk, count, began_s = os.urandom(2**24), 128, time.perf_counter()
    with tempfile.TemporaryFile(dir=folder) as file:
        file.writelines([chunk] * count)
        os.fsync(file.fileno())
    return len(chunk) * count / (time.perf_counter() - began_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any will do")
    parser.add_argument("--shape", default=str(SHAPE), help="a folder with a config.json")
    parser.add_argument("--directory", help="on the disk to write to; the defaults need 7 GB")
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    options = {"load_format": "dummy", "tokenizer": args.tokenizer, "max_model_len": 2048}
    with serving(args.shape, **options) as client:
        plain = tokens_per_second(client, args.streams, args.rounds)
    with tempfile.TemporaryDirectory(dir=args.directory) as folder:
        print(f"the disk takes {disk_bytes_per_second(folder) / 1e6:.0f} MB/s")
        with serving(args.shape, **options, save_hidden_states_config={"output_directory": folder}) as client:
            captured = tokens_per_second(client, args.streams, args.rounds)
            time.sleep(5)
            size_bytes = read_metrics(client)["outrider:capture_directory_bytes"]
        num_saved, num_sent = len(os.listdir(f"{folder}/hidden_states")), args.streams * (args.rounds + 1)
    written = size_bytes / num_sent * captured / OUTPUT_TOKENS
    print(f"plain {plain:.0f} tokens a second, capturing {captured:.0f} ({1 - captured / plain:.1%} less)")
    print(f"{num_saved} of {num_sent} records saved, at {written / 1e6:.0f} MB/s")


if __name__ == "__main__":
    main()
