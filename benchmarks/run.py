"""Prints each kernel's speed beside a peer's: python benchmarks/run.py [SUITE ...] [--threads N]

Each number of threads gets a process of its own, held to that many cores, since JAX has no
other setting for its threads.
"""

import argparse
import importlib
import os
import subprocess
import sys

from harness import median_times

SUITES = ["adamw", "optax", "softmax", "numerics", "schedules"]


def measure(suites, threads, only):
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    print(f"\n{threads} thread{'s' * (threads > 1)}\n")
    print("| Work | Peer | Ours, ms | Peer, ms | Speed | Target | GB/s |\n" + "|---" * 7 + "|")
    for suite in suites:
        for make in importlib.import_module(f"suites.{suite}").races():
            race = make()
            if only not in race.work:
                continue
            ours, peer = median_times(race.ours, race.peer, turns=race.turns)
            target = (
                f"{race.target}{' MISSED' * (peer / ours < race.target)}" if race.target else ""
            )
            rate = f"{race.traffic / ours / 1e9:.0f}" if race.traffic else ""
            cells = f"{ours * 1e3:.3g} | {peer * 1e3:.3g} | {peer / ours:.2f} | {target} | {rate}"
            print(f"| {race.work} | {race.peer_name} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--only", default="", help="run only the work whose name has this text")
    args = parser.parse_args()
    for suite in set(args.suites) - set(SUITES):
        parser.error(f"there is no suite {suite!r}")
    for threads in args.threads:
        if os.environ.get("OMP_NUM_THREADS") == str(threads):
            measure(args.suites or SUITES, threads, args.only)
        else:
            command = [__file__, *args.suites, "--threads", str(threads), "--only", args.only]
            environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
            subprocess.run([sys.executable, *command], env=environment, check=True)


if __name__ == "__main__":
    main()
