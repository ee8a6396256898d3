"""Random numbers under the scope."""

import math

import pytest
import torch
from torch import distributions as d
from torch import nn

import samebits as sb
from samebits.torch import reproducible

from support import assert_same_bits

COUNT = 20_000


def new(dtype=torch.float32):
    return torch.empty(COUNT, dtype=dtype)


def one(x):
    return torch.tensor(x, dtype=torch.float64)


CONTINUOUS = {
    "uniform": (lambda: new().uniform_(-1, 3), d.Uniform(one(-1), 3).cdf),
    "rand": (lambda: torch.rand(COUNT, dtype=torch.float64), lambda x: x),
    "normal": (lambda: new().normal_(1, 2), d.Normal(one(1), 2).cdf),
    "randn": (lambda: torch.randn(200, COUNT // 200).flatten(), d.Normal(one(0), 1).cdf),
    "normal of tensors": (lambda: torch.normal(new().fill_(1), 2), d.Normal(one(1), 2).cdf),
    "log normal": (lambda: new().log_normal_(1, 0.5), d.LogNormal(one(1), 0.5).cdf),
    "cauchy": (lambda: new().cauchy_(1, 2), d.Cauchy(one(1), 2).cdf),
    "exponential": (lambda: new().exponential_(3), d.Exponential(one(3)).cdf),
    "gamma": (lambda: d.Gamma(2.5, 1.0).sample([COUNT]), d.Gamma(one(2.5), 1).cdf),
    "small gamma": (lambda: d.Gamma(0.3, 1.0).sample([COUNT]), d.Gamma(one(0.3), 1).cdf),
    "beta": (lambda: d.Beta(2.0, 1.0).sample([COUNT]), torch.square),
    "truncated": (
        lambda: nn.init.trunc_normal_(new(), a=0, b=9),
        d.HalfNormal(one(1)).cdf,
    ),
}
WEIGHTS = torch.tensor([1.0, 0, 6, 3])
DISCRETE = {
    "bernoulli": (lambda: torch.bernoulli(new().fill_(0.3)), [0.7, 0.3]),
    "geometric": (lambda: new().geometric_(0.5).clamp(max=3), [0, 0.5, 0.25, 0.25]),
    "dropout": (lambda: nn.functional.dropout(torch.ones(COUNT), 0.75), [0.75, 0, 0, 0, 0.25]),
    "multinomial": (lambda: WEIGHTS.multinomial(COUNT, True), [0.1, 0, 0.6, 0.3]),
    "one of each row": (lambda: WEIGHTS.expand(COUNT, 4).multinomial(1)[:, 0], [0.1, 0, 0.6, 0.3]),
    "randint": (lambda: torch.randint(1, 3, [COUNT]), [0, 0.5, 0.5]),
    "randperm": (lambda: torch.randperm(COUNT)[::4].repeat(4) % 2, [0.5, 0.5]),
}


def drawn(draw, seed=0):
    with reproducible():
        torch.manual_seed(seed)
        return draw()


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_draws_pass_kolmogorovs_test_and_are_independent(name):
    draw, cdf = CONTINUOUS[name]
    shares, others = (cdf(drawn(draw, seed).double()) for seed in (0, 1))
    assert (shares.sort().values - torch.arange(COUNT) / COUNT).abs().max() < 2 / math.sqrt(COUNT)
    correlations = torch.stack([shares, shares.roll(1), shares.roll(100), others]).corrcoef()
    assert correlations[0, 1:].abs().max() < 4 / math.sqrt(COUNT)


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_draws_have_their_chances(name):
    draw, chances = DISCRETE[name]
    shares, chances = drawn(draw).long().bincount() / COUNT, torch.tensor(chances)
    assert ((shares - chances).abs() <= 4 * (chances / COUNT).sqrt()).all()


def test_released_draws():
    found = [drawn(draw) for draw, _ in (CONTINUOUS | DISCRETE).values()]
    assert sb.digest(found)[:16] == "9fdcf2907afedde1"


def test_a_draw_depends_on_the_generator_and_the_position_and_not_on_the_layout():
    with reproducible():
        torch.manual_seed(5)
        state, first, second = torch.get_rng_state(), torch.randn(6, 8), torch.randn(6, 8)
        assert not (first == second).any()
        torch.set_rng_state(state)
        assert_same_bits(torch.empty(8, 6).T.normal_(), first)
        own = torch.Generator().manual_seed(5)
        assert_same_bits(
            torch.randn(48, generator=own, dtype=torch.bfloat16), first.bfloat16().view(48)
        )
        assert_same_bits(torch.randn(6, 8), second)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_uniform_half_stays_below_its_end(dtype):
    x = drawn(lambda: torch.rand(COUNT, dtype=dtype))
    assert (x.min(), x.max()) == (0, 1 - torch.finfo(dtype).eps / 2)


def test_the_gradient_of_dropout_has_its_mask():
    x = torch.ones(50, 7, requires_grad=True)
    with reproducible():
        y = nn.functional.dropout(x, 0.5)
        y.sum().backward()
    assert y.unique().tolist() == [0, 2]
    assert_same_bits(x.grad, y)


@pytest.mark.parametrize("shape", [(9, 20), (20, 9)])
def test_orthogonal_initialisation(shape):
    x = drawn(lambda: nn.init.orthogonal_(torch.empty(shape), 2))
    torch.testing.assert_close(torch.linalg.svdvals(x), torch.full([9], 2.0))
