"""Decoding speed on a CPU under OpenMP's wait policies, on an idle machine and beside busy processes.

python benchmarks/cpu_wait_policy.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

NUM_TOKENS, NUM_RUNS = 32, 3
POLICIES = ("OpenMP's default", "PASSIVE")


def tokens_per_s(model: str, load_format: str, policy: str, num_busy: int) -> list[float]:
    """Idle, then busy. It needs a process of its own, since OpenMP reads its policy once."""
    if policy != "PASSIVE":
        import torch  # noqa: F401 (before the engine can set a policy)
    from outrider.engine import LLM, SamplingParams

    llm = LLM(model, device="cpu", load_format=load_format, max_model_len=256, max_num_seqs=1)

    def run() -> float:
        began_s = time.perf_counter()
        llm.generate([[1, 2, 3]], SamplingParams(temperature=0, max_tokens=NUM_TOKENS, ignore_eos=True), use_tqdm=False)
        return NUM_TOKENS / (time.perf_counter() - began_s)

    run()
    idle = statistics.median(run() for _ in range(NUM_RUNS))
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(num_busy)]
    try:
        return [idle, statistics.median(run() for _ in range(NUM_RUNS))]
    finally:
        for process in busy:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--busy", type=int, default=max(1, len(os.sched_getaffinity(0)) // 2), help="other processes")
    parser.add_argument("--policy", choices=POLICIES, help="only this one")
    args = parser.parse_args()
    os.environ.pop("OMP_WAIT_POLICY", None)
    if args.policy:
        idle, busy = tokens_per_s(args.model, args.load_format, args.policy, args.busy)
        print(f"{args.policy}: {idle:.1f} tokens/s idle, {busy:.1f} beside {args.busy} busy processes")
    else:
        for policy in POLICIES:
            subprocess.run([sys.executable, *sys.argv, "--policy", policy], check=True)


if __name__ == "__main__":
    main()
