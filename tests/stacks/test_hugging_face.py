"""Trainer and Accelerate, on a tiny GPT-2."""

import contextlib
import copy

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import samebits as sb
import samebits.torch

from support import MASTER, STOCHASTIC, STORAGES, assert_same_bits, label, threads

STEPS, CLIP = 6, 0.05
SCHEDULE = sb.schedules.cosine(1e-2, STEPS, stop_lr=1e-3, warmup_steps=2)
TOKENS = torch.randint(32, (4 * STEPS, 8), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.roll(-1, 1).masked_fill(TOKENS < 8, -100)  # Rows count for different amounts.
ROWS = [{"input_ids": x, "labels": y} for x, y in zip(TOKENS, LABELS, strict=True)]
SOME_STORAGES = [
    pytest.param(s, id=label(s), marks=[] if s in (MASTER, STOCHASTIC) else [pytest.mark.full])
    for s in STORAGES
]


def gpt2(seed=0, dtype=torch.bfloat16, dropout=0.1):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    config = GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config).to(dtype)


def our_loss(outputs, labels, num_items_in_batch=None):
    return sb.cross_entropy(outputs.logits, labels, denominator=num_items_in_batch)


def everything(model, optimizer):
    saved = optimizer.state_dict()
    run = saved["param_groups"][0]["run_state"]
    return dict(model.state_dict()), saved["state"], run


def trainer_of(model, folder, arguments=(), **options):
    arguments = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": CLIP,
        "save_steps": 3,
        "logging_steps": 1,
        "use_cpu": True,
        "disable_tqdm": True,
    } | dict(arguments)
    return Trainer(model, TrainingArguments(folder, **arguments), train_dataset=ROWS, **options)


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def whole_and_resumed(make, tmp_path):
    """Trains once without a break, then from its checkpoint with other initial weights."""
    whole = make(gpt2(0), tmp_path / "whole")
    whole.train()
    resumed = make(gpt2(1), tmp_path / "resumed")
    resumed.train(resume_from_checkpoint=str(tmp_path / "whole" / "checkpoint-3"))
    assert_same_bits(*(everything(t.model, t.optimizer) for t in (resumed, whole)))
    assert logged(resumed, "learning_rate") == logged(whole, "learning_rate")
    assert everything(whole.model, whole.optimizer)[2]["step"] == STEPS
    assert {p.dtype for p in resumed.model.parameters()} == {torch.bfloat16}
    return whole


@pytest.mark.parametrize("storage", SOME_STORAGES)
def test_trainer_resumes_with_our_optimizer_schedule_and_loss(storage, tmp_path):
    def make(model, folder):
        optimizer = samebits.torch.AdamW(model.named_parameters(), **storage)
        both = optimizer, samebits.torch.ScheduleLR(optimizer, SCHEDULE)
        return trainer_of(model, folder, optimizers=both, compute_loss_func=our_loss)

    trainer = whole_and_resumed(make, tmp_path)
    assert logged(trainer, "learning_rate") == [SCHEDULE(i, dtype="float32") for i in range(STEPS)]
    assert min(logged(trainer, "grad_norm")) > CLIP


def test_trainer_resumes_an_optimizer_that_it_built(tmp_path):
    def make(model, folder):
        kind = samebits.torch.AdamW, {"lr": 1e-2, **STOCHASTIC}
        arguments = {"weight_decay": 0.1, "warmup_steps": 2, "bf16": True}
        return trainer_of(model, folder, arguments, optimizer_cls_and_kwargs=kind)

    trainer = whole_and_resumed(make, tmp_path)
    assert [group["weight_decay"] for group in trainer.optimizer.param_groups] == [0.1, 0.0]
    assert logged(trainer, "learning_rate")[:3] == [0, 5e-3, 1e-2]


def test_trainer_resumes_our_plateau(tmp_path):
    def make(model, folder):
        optimizer = samebits.torch.AdamW(model.named_parameters(), lr=2**-6)
        plateau = samebits.torch.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.5)
        arguments = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
        options = {"optimizers": (optimizer, plateau), "compute_loss_func": our_loss}
        return trainer_of(model, folder, arguments, eval_dataset=ROWS[:2], **options)

    rates = logged(whole_and_resumed(make, tmp_path), "learning_rate")
    assert rates == [2**-6] * 3 + [2**-7] * 2 + [2**-8]


def test_trainer_resumes_a_checkpoint_of_torch_adamw(tmp_path):
    arguments = {"learning_rate": 1e-3, "optim": "adamw_torch"}
    stock = trainer_of(gpt2(0, torch.float32), tmp_path / "stock", arguments)
    stock.train()
    kind = samebits.torch.AdamW, {"lr": 1e-3}
    ours = trainer_of(gpt2(1, torch.float32), tmp_path, arguments, optimizer_cls_and_kwargs=kind)
    ours.train(resume_from_checkpoint=str(tmp_path / "stock" / "checkpoint-3"))
    assert ours.optimizer.optimizer.applied == STEPS
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), atol=1e-5, rtol=0)


def functional_run(opt, model):
    """Steps of two batches each with no stack at all, and the functional optimizer."""
    params = {name: p.detach() for name, p in model.named_parameters()}
    state = opt.init(params)
    for tokens, labels in zip(TOKENS.split(4), LABELS.split(4), strict=True):
        model.zero_grad()
        for x, y in zip(tokens.split(2), labels.split(2), strict=True):
            (our_loss(model(x), y, (labels != -100).sum()) * state.loss_scale).backward()
        grads = {name: p.grad for name, p in model.named_parameters()}
        params, state = opt.step(params, grads, state, donate=True)
    return params, state


def test_trainer_takes_the_steps_of_the_functional_form(tmp_path):
    options = {"lr": SCHEDULE, "max_grad_norm": CLIP, **STOCHASTIC}
    model = gpt2(dropout=0.0)
    optimizer = samebits.torch.AdamW(model.named_parameters(), **options)
    arguments = {"max_grad_norm": 0.0, "lr_scheduler_type": "constant"}
    arguments |= {"train_sampling_strategy": "sequential"}
    both = optimizer, None
    trainer = trainer_of(model, tmp_path, arguments, optimizers=both, compute_loss_func=our_loss)
    trainer.train()
    assert set(logged(trainer, "learning_rate")) == {SCHEDULE.peak}
    params, state = functional_run(sb.adamw(**options), gpt2(dropout=0.0))
    assert_same_bits(
        (dict(model.named_parameters()), optimizer.grad_norm), (params, state.grad_norm)
    )
    assert state.grad_norm > CLIP


def accelerated(model, scheduling, **options):
    """Prepares a run. Returns the accelerator, the bare optimizer, and a function of one epoch."""
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    ours = samebits.torch.AdamW(model.named_parameters(), lr=2**-6, **options)
    if scheduling == "plateau":
        scheduler = samebits.torch.ReduceLROnPlateau(ours, factor=0.5, patience=3, threshold=0.5)
    else:
        scheduler = samebits.torch.ScheduleLR(ours, SCHEDULE)
    loader = DataLoader(ROWS[:12], batch_size=2)
    model, optimizer, scheduler, loader = accelerator.prepare(model, ours, scheduler, loader)

    def epoch():
        for batch in loader:
            with accelerator.accumulate(model):
                loss = our_loss(model(batch["input_ids"]), batch["labels"])
                accelerator.backward(ours.scale(loss))
                if accelerator.sync_gradients and "max_grad_norm" not in options:
                    assert accelerator.clip_grad_norm_(model.parameters(), CLIP) > CLIP
                optimizer.step()
                scheduler.step(*[loss] * (scheduling == "plateau"))
                optimizer.zero_grad()

    return accelerator, ours, epoch


def accelerate_resumes(folder, dtype, scheduling, **options):
    models = gpt2(0, dtype), gpt2(1, dtype)
    accelerator, whole, epoch = accelerated(models[0], scheduling, **options)
    epoch()
    accelerator.save_state(folder)
    epoch()
    accelerator, resumed, epoch = accelerated(models[1], scheduling, **options)
    accelerator.load_state(folder)
    epoch()
    assert_same_bits(everything(models[1], resumed), everything(models[0], whole))
    assert resumed.get_lr() == whole.get_lr()
    return resumed


@pytest.mark.parametrize("storage", SOME_STORAGES)
def test_accelerate_resumes_with_our_schedule(storage, tmp_path):
    optimizer = accelerate_resumes(tmp_path, torch.bfloat16, "schedule", **storage)
    assert (optimizer.applied, optimizer.get_lr()) == (STEPS, [SCHEDULE(STEPS, dtype="float32")])


def test_accelerate_resumes_with_our_plateau(tmp_path):
    assert accelerate_resumes(tmp_path, torch.bfloat16, "plateau").get_lr() == [2**-7]


def test_accelerate_resumes_float16_weights_under_our_loss_scale(tmp_path):
    options = {"loss_scale": sb.LossScale(2.0**20, backoff_factor=2.0**-4), "max_grad_norm": CLIP}
    optimizer = accelerate_resumes(tmp_path, torch.float16, "schedule", **options)
    assert 0 < optimizer.skipped == STEPS - optimizer.applied < 3
    assert optimizer.get_lr() == [SCHEDULE(STEPS, dtype="float32")]  # Skipped steps count too.
    assert all(p.isfinite().all() for p in optimizer.master_params())


def test_prepare_keeps_the_remainders_that_were_loaded_before():
    model, wide = gpt2(), gpt2(dtype=torch.float32)
    optimizer = samebits.torch.AdamW(model.named_parameters())
    optimizer.load_master_params(wide.state_dict())
    Accelerator(cpu=True).prepare(model, optimizer)
    assert_same_bits(optimizer.master_params(), list(wide.parameters()))


@pytest.mark.parametrize("limit", [CLIP, 0])
def test_clipping_released_gradients_is_reported(tmp_path, limit):
    model = gpt2()
    optimizer = samebits.torch.AdamW(model.named_parameters(), release_gradients=True)
    arguments = {"max_steps": 2, "gradient_accumulation_steps": 1, "max_grad_norm": limit}
    trainer = trainer_of(
        model, tmp_path, arguments, optimizers=(optimizer, None), compute_loss_func=our_loss
    )
    expected = pytest.warns(RuntimeWarning, match="nothing is clipped")
    with expected if limit else contextlib.nullcontext():
        trainer.train()
    assert optimizer.applied == 2


@pytest.mark.parametrize(
    "arguments", [{}, {"bf16": True, "activation_checkpointing": True}], ids=str
)
def test_trainer_under_the_scope_gives_one_result_for_any_threads(arguments, tmp_path, monkeypatch):
    def trained(count):
        with threads(count, monkeypatch):
            trainer = trainer_of(copy.deepcopy(start), tmp_path, arguments)
            trainer.train()
        return dict(trainer.model.state_dict()), np.array(logged(trainer, "loss"))

    start = gpt2(dtype=torch.float32, dropout=0)
    with samebits.torch.reproducible():
        found = trained(1)
        assert_same_bits(trained(3), found)
    stock = trained(1)
    assert sb.digest(stock) != sb.digest(found)
    np.testing.assert_allclose(found[1], stock[1], rtol=1e-3 if arguments else 1e-5)
