"""Runs the simulation over a range of seeds, and stops at the first that fails."""

import argparse
from collections import Counter
from multiprocessing import Pool

from tests.simulation.world import simulate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    seen = Counter()
    with Pool(args.workers) as pool:
        for done, counts in enumerate(pool.imap(simulate, range(args.first, args.first + args.seeds), 100), 1):
            seen += counts
            if done % 5000 == 0 or done == args.seeds:
                print(f"{done} seeds passed: {dict(sorted(seen.items()))}", flush=True)


if __name__ == "__main__":
    main()
