"""Runs the scenes of a script in real processes, with gloo on loopback."""

import datetime
import json
import os
import pathlib
import runpy
import socket
import subprocess
import sys

import torch.distributed as dist

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}


def launch(script, scenes, folder):
    """For each number of processes in `scenes`, what each rank's `play` returned for each scene.

    A process joins, in turn, each group that has its rank.
    """
    command = [sys.executable, __file__, script, json.dumps(scenes), folder]
    processes = [subprocess.Popen([*command, str(i)], env=ENVIRONMENT) for i in range(max(scenes))]
    try:
        for process in processes:
            assert process.wait(timeout=900) == 0
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return {n: [json.loads((folder / f"{n}.{i}").read_text()) for i in range(n)] for n in scenes}


def take_part(play, scenes, folder, rank, world):
    store = dist.FileStore(str(folder / f"store{world}"), world)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=world, timeout=datetime.timedelta(minutes=6)
    )
    (folder / f"{world}.{rank}").write_text(json.dumps({x: play(x, folder) for x in scenes}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    runpy.run_path(str(pathlib.Path(__file__).parents[1] / "kernel_cache.py"))["install"]()
    play, rank = runpy.run_path(sys.argv[1])["play"], int(sys.argv[4])
    for world, scenes in json.loads(sys.argv[2]).items():
        if rank < int(world):
            take_part(play, scenes, pathlib.Path(sys.argv[3]), rank, int(world))
    # A thread of torch's gloo backend may still be freeing a tensor, which aborts the process if
    # Python is shutting down. So leave without the shutdown.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
