"""Every sample in the manual and in the docstrings runs, and the public names are as promised."""

import doctest
import graphlib
import importlib
import pathlib
import re
import runpy

import grimp
import pytest

import samebits

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [
    p
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in p.read_text("utf-8")
]
SOURCE = pathlib.Path(samebits.__file__).parent
MODULES = [
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(SOURCE.rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]
PUBLIC = {
    "samebits": """EMA EMAState LossScale Numerics Optimizer OptimizerState Plateau PlateauState
        Policy Variable adafactor adagrad adam adamw attention autocast conv cross_entropy
        cross_entropy_and_grad digest ema embedding function gelu lamb layer_norm linear
        linear_cross_entropy lion load log_softmax log_softmax_backward logsumexp
        logsumexp_backward matmul mean muon ops plateau rms_norm rmsprop rule save schedules sgd
        sigmoid silu softmax softmax_backward softmin softmin_backward sum tanh vjp""",
    "samebits.schedules": "Schedule constant cosine exponential from_config join linear wsd",
    "samebits.ops": """Value bias_correction clip cos erf exp expm1 is_finite is_nan log log1p max
        maximum mean min minimum power round_to sigmoid sign sin sqrt stop_gradient sum tanh
        where""",
    "samebits.torch": """Adafactor Adagrad Adam AdamW EMA LAMB Lion Muon Optimizer RMSprop
        ReduceLROnPlateau SGD ScheduleLR apply_policy from_functional micro_batches record
        reproducible to_functional to_stock""",
    "samebits.jax": "reproducible",
    "samebits.optax": """State adafactor adagrad adam adamw apply_updates from_functional from_rule
        from_stock lamb lion muon reduce_on_plateau rmsprop sgd to_functional to_stock""",
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "page"}
    blocks = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert len(blocks) == text.count("```python")
    for block in blocks:
        padding = "\n" * text.count("\n", 0, block.start(1))  # So that errors show the page's line.
        exec(compile(padding + block[1], str(page), "exec"), namespace)


@pytest.mark.parametrize("module", MODULES)
def test_docstrings(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert (failed, attempted > 0) == (0, True)


def test_the_list_of_operations_is_that_of_the_tables(capsys):
    runpy.run_path(str(ROOT / "docs/operations.py"))
    assert capsys.readouterr().out == (ROOT / "docs/operations.md").read_text("utf-8")


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("samebits", cache_dir=None)
    imports = {x: graph.find_modules_directly_imported_by(x) for x in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == PUBLIC[name].split()
    assert all(getattr(module, public).__doc__ for public in module.__all__)
