"""Runs torch's own samples of its operators under `reproducible`, in float32 and with gradients.

    python benchmarks/operators.py [--samples N] [NAME ...]

Each operator must be refused, or agree with stock torch to rounding and have the same bits in a
second process that has one thread and the most basic instruction set. It exits with 1 otherwise.
"""

import argparse
import collections
import concurrent.futures
import fnmatch
import itertools
import json
import os
import re
import subprocess
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import samebits as sb
from samebits.torch import reproducible

PLAIN_CPU = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_CBWR": "COMPATIBLE",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "OMP_NUM_THREADS": "1",
}
UNINITIALISED = re.compile(r"empty|resize_|as_strided.partial")
RANDOM = re.compile(
    r"dropout|^rand|normal|uniform|bernoulli|multinomial|cauchy|exponential$|geometric"
    r"|rrelu|fractional|multi_head"
)
ROUGH = ["nn.functional.ctc_loss", "native_layer_norm"]
"""Torch's float32 gradient is further from the truth than the tolerance, so float64 judges."""


def evaluate(info, sample, widens=False):
    """The results for a copy of a sample, and the gradients of a weighted sum of them."""

    def copied(x):
        is_tensor = isinstance(x, torch.Tensor) and x.layout is torch.strided
        if not is_tensor or "as_strided" in info.name:
            return x
        dtype = torch.float64 if widens and x.dtype is torch.float32 else x.dtype
        return x.detach().to(dtype, copy=True).requires_grad_(x.requires_grad)

    x, args, kwargs = tree_map(copied, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    results = [y for y in tree_leaves(info.op(x, *args, **kwargs)) if y is not None]
    given, ends = (
        [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor) and t.requires_grad]
        for tree in ((x, args, kwargs), results)
    )
    if given and ends:
        seeds = [(torch.arange(y.numel()) % 5 / 4 + 1).to(y.dtype).view(y.shape) for y in ends]
        results += torch.autograd.grad(ends, given, seeds, allow_unused=True)
    results = [y.detach() if isinstance(y, torch.Tensor) else y for y in results]
    return tree_map(torch.Tensor.float, results) if widens else results


def compare(info, sample, ours, theirs):
    """Raise AssertionError unless they agree. For random draws, only their kinds can."""
    assert len(ours) == len(theirs)
    is_random = RANDOM.search(info.name) or sample.kwargs.get("dropout_p")
    for a, b in zip(ours, theirs, strict=True):
        if isinstance(b, torch.Tensor) and (is_random or UNINITIALISED.search(info.full_name)):
            assert (a.dtype, a.shape) == (b.dtype, b.shape)
        elif a is None:  # A gradient of zeros.
            assert b is None or not b.any()
        elif isinstance(b, torch.Tensor) and b.is_floating_point():
            size = float(b.nan_to_num(0, 0, 0).abs().max()) if b.numel() else 0
            rtol = max(1e-4, 4 * torch.finfo(b.dtype).eps)
            torch.testing.assert_close(a, b, rtol=rtol, atol=2e-5 * max(1, size), equal_nan=True)
        else:
            torch.testing.assert_close(a, b, equal_nan=True)


def outcome(info, most, checks):
    """ "right", "refused" or "wrong", and a digest or the reason."""
    found = []
    try:
        with reproducible():  # Stock torch would draw other samples on another CPU.
            torch.manual_seed(0)
            samples = list(info.sample_inputs("cpu", torch.float32, info.supports_autograd))
        for sample in itertools.islice(samples, 0, None, max(1, -(-len(samples) // most))):
            with reproducible():
                found.append(evaluate(info, sample))
            if checks:
                compare(info, sample, found[-1], evaluate(info, sample, info.name in ROUGH))
    except Exception as error:
        if refusal := re.match(r"samebits cannot make (.*) give", str(error)):
            return "refused", refusal[1]
        return "wrong", f"sample {len(found)}: {type(error).__name__}: {error}"[:400]
    tensors = [y.resolve_conj() for y in tree_leaves(found) if isinstance(y, torch.Tensor)]
    dense = [] if UNINITIALISED.search(info.full_name) else [y.to_dense() for y in tensors]
    return "right", sb.digest([y.to(torch.complex128) if y.is_complex() else y for y in dense])


def outcomes(cpu, settings):
    environment = os.environ | settings | {"PYTHONHASHSEED": "0"}  # Some samples come from a set.
    command = [sys.executable, *sys.argv, "--cpu", cpu]
    return json.loads(subprocess.check_output(command, env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["*"], help="patterns, such as 'nn.*'")
    parser.add_argument("--samples", type=int, default=10**9, help="at most so many of each")
    parser.add_argument("--cpu", choices=["own", "plain"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    chosen = [
        info
        for info in op_db
        if torch.float32 in info.supported_dtypes("cpu")
        and "jiterator" not in info.name  # It needs a GPU.
        and any(fnmatch.fnmatch(info.full_name, name) for name in options.names)
    ]
    if options.cpu:
        json.dump([outcome(x, options.samples, options.cpu == "own") for x in chosen], sys.stdout)
        return 0
    with concurrent.futures.ThreadPoolExecutor() as pool:
        first, others = pool.map(outcomes, ["own", "plain"], [{}, PLAIN_CPU])
    counts = collections.defaultdict(collections.Counter)
    for info, (kind, detail), other in zip(chosen, first, others, strict=True):
        if kind == "right" and other != [kind, detail]:
            kind, detail = "wrong", "other bits on the plain CPU"
        if kind != "right":
            print(f"{kind} {info.full_name}: {detail}")
        counts["all"][kind] += 1
        counts["nn.functional"][kind] += info.name.startswith("nn.functional")
    for group, own in counts.items():
        print(f"{group}: " + ", ".join(f"{own[k]} {k}" for k in ("right", "refused", "wrong")))
    return bool(counts["all"]["wrong"])


if __name__ == "__main__":
    sys.exit(main())
