"""apply_policy gives an existing module the rules of a layer."""

import contextlib
import copy
import dataclasses
import functools
import gc
import inspect
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import samebits as sb
from samebits.torch import apply_policy, reproducible

from support import assert_same_bits, some


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm = nn.Embedding(10, 8), nn.LayerNorm(8)
        self.attend = nn.MultiheadAttention(8, 2)  # It reads the weights of a child itself.
        self.block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
        self.head = nn.Linear(8, 10, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("offset", torch.tensor(1))

    def forward(self, tokens, scale=1.0):
        x = self.norm(self.embed(tokens + self.offset))
        return {"logits": scale * self.head(self.block(self.attend(x, x, x)[0])), "tokens": tokens}


TOKENS = torch.arange(6)
COMPILED = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
EAGER_AND_COMPILED = pytest.mark.parametrize(
    "way", [lambda x: x, COMPILED], ids=["eager", "compiled"]
)


def output_dtypes(model):
    seen = {}
    for name in ("embed", "norm", "block.0", "block.1", "head"):
        note = lambda _, __, y, name=name: seen.update({name: y.dtype})  # noqa: E731
        model.get_submodule(name).register_forward_hook(note)
    return seen, model(TOKENS)


def test_a_mixed_model_computes_in_half_and_keeps_what_it_stores():
    model, plain = Model(), Model()
    parameters = list(model.parameters())
    apply_policy(model, sb.Policy("float32", "bfloat16", "float32"), {nn.LayerNorm: "float32"})
    assert_same_bits(dict(model.state_dict()), dict(plain.state_dict()))
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(inspect.signature(model.forward).parameters) == ["tokens", "scale"]

    seen, output = output_dtypes(model)
    assert seen == dict.fromkeys(seen, torch.bfloat16) | {"norm": torch.float32}
    assert (output["logits"].dtype, output["tokens"].dtype) == (torch.float32, torch.int64)
    for result in (output, plain(TOKENS)):
        result["logits"].square().mean().backward()
    assert all(p.grad.dtype == torch.float32 for p in parameters)
    assert (
        torch.cosine_similarity(model.head.weight.grad.ravel(), plain.head.weight.grad.ravel(), 0)
        > 0.99
    )
    assert torch.allclose(model.block[1].running_mean, plain.block[1].running_mean, atol=1e-2)
    assert model.block[1].running_mean.any()
    assert model.block[:1](torch.ones(8)).dtype == torch.bfloat16


def test_half_storage_with_overrides_by_name():
    model = apply_policy(Model(), "p=bf16,c=f32", {"no*": "float32", "block": "mixed_float16"})
    stored = {name: x.dtype for name, x in model.state_dict().items()}
    assert model.head.weight is model.embed.weight
    assert [stored[name] for name in ("head.weight", "norm.bias", "block.0.bias", "offset")] == [
        torch.bfloat16,
        torch.float32,
        torch.float32,
        torch.int64,
    ]
    seen, _ = output_dtypes(model)
    assert list(seen.values()) == [torch.float32] * 2 + [torch.float16] * 2 + [torch.float32]


def test_an_integer_submodule_reads_its_weights_wide_and_none_is_stale():
    model = apply_policy(Model(), "mixed_bfloat16", {"embed": "int32"})
    seen, first = output_dtypes(model)
    assert (seen["embed"], seen["head"]) == (torch.float32, torch.bfloat16)
    with sb.autocast("float16"):
        assert model.head.weight.dtype == torch.float16
        model.get_submodule("head")._parameters["weight"].detach().fill_(2)
        assert (model.head.weight == 2).all()
    assert not torch.equal(model(TOKENS)["logits"], first["logits"])


@pytest.mark.parametrize(
    "way",
    [
        COMPILED,
        lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
    ],
    ids=["compiled", "recomputed"],
)
def test_the_same_gradients_another_way(way):
    results = []
    for wrap in (way, lambda model: model):
        model = apply_policy(Model(), "mixed_bfloat16", {nn.LayerNorm: "float32"})
        logits = wrap(model)(TOKENS)["logits"]
        sb.cross_entropy(logits, TOKENS).backward()
        results.append([logits, *(p.grad for p in model.parameters())])
    assert_same_bits(*results)


class Shifted(nn.Module):
    """Its buffer makes the left factor a float32."""

    def __init__(self, run=lambda f, x: f(x)):
        super().__init__()
        torch.manual_seed(0)
        self.w, self.last, self.run = nn.Parameter(torch.randn(4, 4)), nn.Linear(4, 4), run
        self.register_buffer("shift", torch.randn(4))

    def inner(self, x):
        return self.last((x @ self.w + self.shift) @ self.w).sin() * self.w

    def forward(self, x):
        return self.run(self.inner, x)


def with_gradients(model, way=lambda model: model):
    x = torch.linspace(-1, 1, 16).reshape(4, 4).requires_grad_()
    y = way(model)(x)
    y.sum().backward()
    return [y, x.grad, *(p.grad for p in model.parameters())]


@EAGER_AND_COMPILED
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "bfloat16"])
def test_a_product_with_a_float32_buffer_is_in_the_compute_dtype(way, policy):
    class ByHand(Shifted):
        def inner(self, x):
            return self.last((x @ self.w + self.shift).bfloat16() @ self.w).sin() * self.w

    torch._dynamo.reset()
    actual = with_gradients(apply_policy(Shifted(), policy), way)
    assert_same_bits(actual, with_gradients(apply_policy(ByHand(), policy)))
    exact = Shifted().double()(torch.linspace(-1, 1, 16).reshape(4, 4).double())
    torch.testing.assert_close(actual[0].double(), exact, rtol=0, atol=0.06)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "bfloat16", "p=bf16,c=f32"])
@pytest.mark.parametrize(
    "scope",
    some([contextlib.nullcontext, reproducible], [contextlib.nullcontext]),
    ids=["stock", "reproducible"],
)
def test_a_checkpoint_recomputes_under_the_policy(reentrant, policy, scope):
    once = functools.partial(checkpoint, use_reentrant=reentrant)
    results = []
    for run in (lambda f, x: f(x), once, lambda f, x: once(lambda x: once(f, x), x)):
        model = apply_policy(Shifted(run), policy, {"last": "float32"})
        with scope(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "None of the inputs")  # Of a nested checkpoint.
            results.append(with_gradients(model))
    assert_same_bits(results[1:], results[:1] * 2)


def test_a_compiled_checkpoint_of_a_method():
    model = apply_policy(Shifted(functools.partial(checkpoint, use_reentrant=False)), "bf16-mixed")
    torch._dynamo.reset()
    assert_same_bits(
        with_gradients(model, COMPILED), with_gradients(apply_policy(Shifted(), "bf16-mixed"))
    )


def test_an_error_leaves_torch_as_it_was():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        apply_policy(Shifted(), "mixed_bfloat16")(torch.ones(3, 3))
    assert not torch.overrides.has_torch_function([torch.ones(1)])


def test_a_transformer_layer_keeps_its_fused_kernel():
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).bfloat16().eval()
    x = torch.randn(2, 9, 16, dtype=torch.bfloat16)
    with torch.no_grad():
        assert_same_bits(layer(x), apply_policy(nn.Sequential(layer), "bfloat16")(x))


@EAGER_AND_COMPILED
def test_a_float32_loss_is_not_rounded(way):
    from transformers.utils import ModelOutput

    @dataclasses.dataclass
    class Output(ModelOutput):
        loss: torch.Tensor | None = None
        logits: torch.Tensor | None = None

    class Scored(nn.Module):
        def forward(self, x):
            loss = x.float().sum() + 10.76178
            return loss, {"loss": loss}, Output(loss, x.float())

    bare, named, output = way(apply_policy(Scored(), "mixed_bfloat16"))(torch.ones(1))
    assert_same_bits([bare, named["loss"], output.loss], [torch.tensor(11.76178)] * 3)
    assert output.logits.dtype == torch.bfloat16


class Cos(nn.Module):
    def forward(self, x):
        return x.cos()


@EAGER_AND_COMPILED
def test_deferred_casts_give_an_override_unrounded_inputs(way):
    model, x = nn.Sequential(nn.Sequential(Cos())), torch.tensor([997.0, 999.0])
    for options, seen in ({"defer_casts": True}, x), ({}, x.bfloat16().float()):
        apply_policy(model, "c=bf16,o=f32", {Cos: "float32"}, **options)
        assert_same_bits(way(pickle.loads(pickle.dumps(model)))(x), seen.cos())


def test_a_module_of_one_dtype_does_not_defer():
    model = apply_policy(Model(), "mixed_bfloat16", {"attend*": "float32"}, defer_casts=True)
    x = torch.ones(2, 8, dtype=torch.bfloat16)
    assert model.attend(x, x, x)[0].dtype == torch.float32  # The pattern names its child too.
    assert model.block(x.float()).dtype == torch.bfloat16


def test_a_class_dies_with_its_last_module():
    kind = type("Made", (nn.Linear,), {})
    kind.instance = apply_policy(kind(2, 2), "mixed_bfloat16")  # As torch's parametrize ties them.
    kind.instance(torch.ones(2))
    alive = weakref.ref(kind)
    del kind
    gc.collect()
    assert alive() is None


def test_copies_keep_the_policy():
    model = apply_policy(Model().eval(), "mixed_float16")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(other) is type(model)
        assert other.head.weight is other.embed.weight
        assert_same_bits(other(TOKENS), model(TOKENS))
    assert apply_policy(model, "float32")(TOKENS)["logits"].dtype == torch.float32


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"nrom": "float32"}, ValueError, "Did you mean 'norm'"),
        ({"head": "float32"}, ValueError, "'embed.weight' and 'head.weight' are tied"),
        ({3: "float32"}, TypeError, "name or type"),
        ({"norm": "flaot32"}, ValueError, "no policy"),
    ],
)
def test_bad_overrides_change_nothing(overrides, error, message):
    model = Model()
    with pytest.raises(error, match=message):
        apply_policy(model, "bfloat16", overrides)
    assert (type(model), model.embed.weight.dtype) == (Model, torch.float32)


def test_a_compiled_module_is_refused():
    with pytest.raises(TypeError, match="Apply the policy before"):
        apply_policy(torch.compile(Model()), "bfloat16")
