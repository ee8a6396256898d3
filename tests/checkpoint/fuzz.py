"""Loads damaged copies of two files with little memory: `python fuzz.py COUNT OURS PLAIN`.

Loading may raise only ValueError. A file that loads must be valid to the safetensors library and
hold the same data there, and a copy of our own file must still hold what was saved.
"""

import collections
import json
import os
import random
import resource
import sys
from pathlib import Path

import safetensors

import samebits as sb
from samebits.checkpoint.comparison import compare
from samebits.checkpoint.elements import CODES

HEADROOM = 64 << 20
NUMBERS = [-1, 0, 1, 2, 3, 8, 48, 2**27, 2**31, 2**32, 2**62, 2**63, 2**64, 10**400, 1.5, True]
VALUES = [*NUMBERS, None, "", "1", "[]", "{}", [], {}, [[]], [0, 2**40], *CODES.values()]


def change_a_value(node, rng):
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8:
        change_a_value(node[key], rng)
    elif rng.random() < 0.2:
        del node[key]
    else:
        node[key] = rng.choice(VALUES)


def damage(data, rng):
    start = 8 + int.from_bytes(data[:8], "little")
    header, at = json.loads(data[8:start]), rng.randrange(len(data))
    match rng.randrange(6):
        case 0:
            return data[:at] + rng.randbytes(rng.randrange(4)) + data[at + rng.randrange(4) :]
        case 1:
            return rng.getrandbits(rng.randrange(1, 65)).to_bytes(8, "little") + data[8:]
        case 2:
            return data[:at] + data[rng.randrange(len(data)) :]
        case 3:  # Consistent in itself, and far larger than the file.
            size, end = 2 ** rng.randrange(62), len(data) - start
            header["vast"] = {"dtype": "U8", "shape": [size], "data_offsets": [end, end + size]}
        case _:
            change_a_value(header, rng)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[start:]


def cap_memory():
    statm = Path("/proc/self/statm")
    if statm.exists():  # Only Linux enforces the limit.
        limit = int(statm.read_text().split()[0]) * resource.getpagesize() + HEADROOM
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def main(count, ours, plain):
    rng, outcomes = random.Random(0), collections.Counter()
    seeds, saved = [(p, p.read_bytes()) for p in (ours, plain)], sb.digest(sb.load(ours))
    path = ours.with_name("damaged")
    descriptor = os.open(path, os.O_CREAT | os.O_WRONLY, 0o600)
    cap_memory()
    for _ in range(count):
        source, data = rng.choice(seeds)
        data = damage(data, rng)
        os.ftruncate(descriptor, os.pwrite(descriptor, data, 0))
        try:
            loaded = sb.load(path)
        except ValueError as error:
            assert str(error).startswith(str(path)), (error, data)  # noqa: PT017
            outcomes["refused"] += 1
            continue
        theirs = {name: bytes(x["data"]) for name, x in safetensors.deserialize(data)}
        assert theirs == {name: x.tobytes() for name, x in loaded.items()}, data
        if b"samebits." in data:
            assert sb.digest(loaded) == saved, data
        assert bool(compare(source, path)[0]) == (sb.digest(loaded) != sb.digest(sb.load(source)))
        outcomes["read"] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(int(sys.argv[1]), *map(Path, sys.argv[2:]))
