"""LoRA adapters of peft under Trainer, which reloads them as float32."""

import peft
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

import samebits.torch

from support import SEVEN_BYTES, assert_same_bits

TOKENS = torch.randint(32, (8, 8), generator=torch.Generator().manual_seed(0))


class BackToBFloat16(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        for p in model.parameters():
            if p.requires_grad:
                p.data = p.data.bfloat16()


def trained(folder, *, half, resume=None, callbacks=(), **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)).bfloat16()
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=not half)
    quiet = {"use_cpu": True, "disable_tqdm": True}
    trainer = Trainer(
        model,
        TrainingArguments(
            folder, per_device_train_batch_size=2, max_steps=4, save_steps=2, **quiet
        ),
        train_dataset=[{"input_ids": x, "labels": x} for x in TOKENS],
        optimizer_cls_and_kwargs=(samebits.torch.AdamW, {"lr": 0.01, "names": model, **options}),
        callbacks=list(callbacks),
    )
    trainer.train(resume and str(resume / "checkpoint-2"))
    optimizer = trainer.optimizer.optimizer
    assert optimizer.applied == 4
    return optimizer


def everything(optimizer):
    return samebits.torch.to_functional(optimizer)


@pytest.mark.parametrize("options", [{}, pytest.param(SEVEN_BYTES, marks=pytest.mark.full)])
def test_bfloat16_adapters_resume(options, tmp_path):
    whole = trained(first := tmp_path / "whole", half=True, **options)
    same = trained(tmp_path, half=True, resume=first, callbacks=[BackToBFloat16], **options)
    assert_same_bits(everything(same), everything(whole))

    wide = trained(tmp_path, half=True, resume=first, **options)
    assert {p.dtype for p in wide.param_groups[0]["params"]} == {torch.float32}
    torch.testing.assert_close(wide.master_params(), whole.master_params(), rtol=0, atol=2e-3)


def test_float32_adapters_resume_as_they_are_and_overrides_see_their_names(tmp_path):
    options = {"half": False, "overrides": {"*.v_proj.lora_B.*": {"lr": 0.0}}}
    whole = trained(first := tmp_path / "whole", **options)
    assert_same_bits(everything(trained(tmp_path, resume=first, **options)), everything(whole))
    params, state = everything(whole)
    assert [name.split(".")[-4] for name, p in params.items() if not p.any()] == ["v_proj"]
    assert state.buffers.keys() == {"exp_avg", "exp_avg_sq"}
