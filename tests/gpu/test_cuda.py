"""What only a real GPU can show. The tests that take the `gpu` fixture run on it too."""

import functools

import numpy as np
import optree
import pytest
import torch

import samebits as sb
import samebits.torch

from support import (
    EVERY_MOMENT,
    NATIVE,
    RULES,
    SEVEN_BYTES,
    STOCHASTIC,
    Backend,
    as_dtype,
    assert_backends_agree,
    assert_same_bits,
    final,
    wild,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


class OnCuda(Backend):
    def put(self, tree):
        return optree.tree_map(torch.Tensor.cuda, super().put(tree))


TRITON, EAGER = OnCuda("torch", True), OnCuda("torch", False)


@pytest.mark.parametrize("storage", [{}, STOCHASTIC, SEVEN_BYTES], ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_many_programs_at_once(rng, rule, storage):
    sizes = [9_000_001, *rng.integers(0, 9000, 40)]
    params, *gradients = ([wild(rng, (n,), "bfloat16") for n in sizes] for _ in range(3))
    make = functools.partial(
        RULES[rule], **EVERY_MOMENT.get(rule, {}), max_grad_norm=1.0, **storage
    )
    assert_backends_agree(make, params, gradients, [NATIVE, TRITON, EAGER])


@pytest.mark.parametrize("backend", [TRITON, EAGER], ids=str)
@pytest.mark.parametrize("classes", [10, 1000, 8192, 50_257])
def test_large_rows(rng, classes, backend):
    x = as_dtype(rng.normal(size=(300, classes)) * 9, "bfloat16")
    labels = rng.integers(0, classes, 300)
    assert_same_bits(
        sb.cross_entropy_and_grad(*backend.put((x, labels)), compiled=backend.compiled),
        sb.cross_entropy_and_grad(x, labels),
    )
    for axis in (0, 1):
        actual = sb.softmax(backend.put(x), axis, compiled=backend.compiled)
        assert_same_bits(actual, sb.softmax(x, axis))


def test_a_cuda_graph_replays_the_step(rng):
    params = {str(i): wild(rng, (2000,), "bfloat16") for i in range(30)}
    gradients = [{k: wild(rng, x.shape, "bfloat16") for k, x in params.items()} for _ in range(4)]
    gradients[2]["7"][5] = np.inf
    options = {"max_grad_norm": 1.0, "loss_scale": sb.LossScale(growth_interval=2), **STOCHASTIC}
    opt = sb.adamw(sb.schedules.cosine(0.1, 9, 0.0), **options)
    weights, grads = TRITON.put((params, gradients[0]))
    state, graph = opt.init(weights), torch.cuda.CUDAGraph()
    opt.step(weights, grads, state, donate=True)
    with torch.cuda.graph(graph):
        opt.step(weights, grads, state, donate=True)
    for new in gradients[1:]:
        torch._foreach_copy_(list(grads.values()), list(TRITON.put(new).values()))
        graph.replay()
    assert_same_bits((weights, state), final(opt, params, gradients))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_training_never_synchronises():
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(9))).cuda()
    x, labels = torch.ones(4, 8, device="cuda"), torch.arange(4, device="cuda")
    lr = torch.tensor(0.1, device="cuda")
    opt = samebits.torch.AdamW(model.parameters(), lr, max_grad_norm=1.0, loss_scale=sb.LossScale())
    try:
        for _ in range(3):
            opt.zero_grad()
            opt.scale(sb.cross_entropy(model(x), labels)).backward()
            opt.step()
            torch.cuda.set_sync_debug_mode("error")
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(rng):
    x = torch.from_numpy(rng.normal(size=(4, 9)).astype(np.float32))
    assert_same_bits(sb.softmax(x.to("cuda:1")), sb.softmax(x))
    sb.softmax_backward(x.to("cuda:0"), x.to("cuda:0"))
    with pytest.raises(ValueError, match="Move them to one device"):
        sb.softmax_backward(x.to("cuda:1"), x.to("cuda:0"))
