"""Prints each kernel beside its fastest peer, and beside the limit of the memory or the CPU.

Each number of threads gets a process of its own, held to that many cores, since JAX has no
other setting for its threads.
"""

import argparse
import importlib
import os
import re
import subprocess
import sys

import harness

IN_GRAPHS = ["adamw", "step", "softmax", "functions", "products", "layers"]
ON_ANY_DEVICE = [*IN_GRAPHS, "rules", "whole", "numerics", "models"]
SUITES = [*ON_ANY_DEVICE, "jax", "flax", "schedules"]


def measure(suites, threads, only):
    on_cpu = harness.DEVICE == "cpu"
    if on_cpu and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    limit, peak = harness.bandwidth(), on_cpu and harness.peak(threads)
    place = f"{threads} thread{'s' * (threads > 1)}" if on_cpu else harness.DEVICE
    place += f", arithmetic at {peak / 1e9:.0f} GFLOP/s" * on_cpu
    if harness.GRAPHS:  # A backward pass runs on the stream of its forward pass.
        cuda = importlib.import_module("torch").cuda
        cuda.set_stream(cuda.Stream(harness.DEVICE))
        place += ", replaying graphs"
    print(f"\n{place}, memory at {limit / 1e9:.0f} GB/s\n")
    print("| Work | Fastest peer | Ours, ms | Peer, ms | Speed | Aim | Of the limit |")
    print("|---" * 7 + "|")
    for suite in suites:
        for make in importlib.import_module(f"suites.{suite}").races():
            race = make()
            if not re.search(only, race.work):
                continue
            rivals = race.ours, *race.peers.values()
            if not harness.GRAPHS:
                ours, *theirs = harness.median_times(*rivals, turns=race.turns, before=race.before)
            elif race.can_be_captured and not race.before:
                ours, *theirs = harness.replay_times(*rivals, turns=race.turns)
            else:
                print(f"| {race.work} | cannot be captured {'| ' * 5}|")
                continue
            peer, name = min(zip(theirs, race.peers, strict=True))
            target = race.target and (race.target if on_cpu else min(race.target, 1.0))
            aim = f"{target:.2g}{' missed' * (peer / ours < target)}" if target else ""
            share = f"{race.traffic / ours / limit:.0%}" if race.traffic else ""
            share = f"{race.flops / ours / peak:.0%}" if race.flops and peak else share
            cells = f"{ours * 1e3:.3g} | {peer * 1e3:.3g} | {peer / ours:.2f} | {aim} | {share}"
            print(f"| {race.work} | {name} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--threads", type=int, nargs="+", help="by default 1 and 2 on a CPU")
    parser.add_argument("--device", default="cpu", help="a device of torch, such as cuda")
    parser.add_argument("--only", default="", help="run only the work whose name has this pattern")
    parser.add_argument("--graphs", action="store_true", help="time replays of CUDA graphs")
    args = parser.parse_args()
    if args.graphs and not args.device.startswith("cuda"):
        parser.error("--graphs needs --device cuda")
    allowed = SUITES if args.device == "cpu" else IN_GRAPHS if args.graphs else ON_ANY_DEVICE
    for suite in set(args.suites) - set(allowed):
        parser.error(f"there is no suite {suite!r} for {args.device}{' in graphs' * args.graphs}")
    if "BENCHMARK_DEVICE" in os.environ:
        measure(args.suites or allowed, int(os.environ["OMP_NUM_THREADS"]), args.only)
        return
    for threads in args.threads or ([1, 2] if args.device == "cpu" else [1]):
        settings = {"OMP_NUM_THREADS": str(threads), "BENCHMARK_DEVICE": args.device}
        # NumPy's threads would spin through the next rival's turn. This is 2^24 cycles.
        settings["OPENBLAS_THREAD_TIMEOUT"] = "24"
        settings["JAX_NUM_CPU_DEVICES"] = "2"
        settings["BENCHMARK_GRAPHS"] = str(int(args.graphs))
        subprocess.run([sys.executable, *sys.argv], env=os.environ | settings, check=True)


if __name__ == "__main__":
    main()
