"""The scope on the triton target gives the bits that it gives on the CPU."""

import torch
from torch import nn

from samebits.targets import dispatch
from samebits.torch import micro_batches, reproducible

from support import assert_same_bits


def trained(device):
    with reproducible(), torch.device(device):
        torch.manual_seed(0)
        image = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(2)
        model = nn.Sequential(*image, nn.TransformerEncoderLayer(4, 2, 8, batch_first=True))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in micro_batches(model, 3):
            logits = model(torch.randn(2, 1, 6, 6))
            nn.functional.cross_entropy(logits, torch.randint(2, (2, 4))).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return dict(model.state_dict()), logits[:, 0].softmax(-1).multinomial(2)


def test_a_step(gpu):
    with dispatch.diverted(None):
        expected = trained("cpu")
    assert_same_bits(trained(gpu.device), expected)
