"""Lightning, on a tiny classifier."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch.utils.data import DataLoader, TensorDataset

import samebits as sb
import samebits.torch

from support import MASTER, STOCHASTIC, assert_same_bits, label

pytestmark = pytest.mark.filterwarnings(
    "ignore:The '.*_dataloader' does not have many workers",
    r"ignore:`isinstance\(treespec, LeafSpec\)` is deprecated:FutureWarning",
    "ignore:Checkpoint directory .* exists and is not empty",
    "ignore:.PU available but not used",
)

EPOCHS, CLIP = 4, 0.05
SCHEDULE = sb.schedules.cosine(1e-2, 2 * EPOCHS, stop_lr=1e-3, warmup_steps=2)
INPUTS = torch.randn(16, 6, generator=torch.Generator().manual_seed(0))
LOADER = DataLoader(TensorDataset(INPUTS, INPUTS.argmax(1)), batch_size=4)


class Classifier(lightning.LightningModule):
    def __init__(self, seed, plateau=False, **options):
        super().__init__()
        torch.manual_seed(seed)
        self.net = torch.nn.Sequential(
            torch.nn.Linear(6, 9), torch.nn.Tanh(), torch.nn.Linear(9, 6)
        )
        self.plateau, self.options = plateau, options

    def training_step(self, batch):
        loss = sb.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = samebits.torch.AdamW(self.named_parameters(), lr=2**-6, **self.options)
        if self.plateau:
            scheduler = samebits.torch.ReduceLROnPlateau(optimizer, "min", 0.5, 2, threshold=0.5)
        else:
            scheduler = samebits.torch.ScheduleLR(optimizer, SCHEDULE)
        config = {"scheduler": scheduler, "interval": "step", "monitor": "loss"}
        return {"optimizer": optimizer, "lr_scheduler": config}


def fit(module, folder, precision, resume=None, accumulate=2):
    trainer = lightning.Trainer(
        accelerator="cpu",
        precision=precision,
        max_epochs=EPOCHS,
        accumulate_grad_batches=accumulate,
        gradient_clip_val=CLIP,
        callbacks=ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, LOADER, ckpt_path=resume, weights_only=True)
    return trainer.optimizers[0]


def everything(optimizer):
    saved = optimizer.state_dict()
    return (
        optimizer.param_groups[0]["params"],
        saved["state"],
        saved["param_groups"][0]["run_state"],
    )


def whole_and_resumed(tmp_path, precision, **options):
    whole = fit(Classifier(0, **options), tmp_path, precision)
    checkpoint = tmp_path / "epoch=1.ckpt"
    resumed = fit(Classifier(1, **options), tmp_path, precision, checkpoint)
    assert_same_bits(everything(resumed), everything(whole))
    assert (resumed.applied, resumed.get_lr()) == (2 * EPOCHS, whole.get_lr())
    return resumed


@pytest.mark.parametrize("storage", [MASTER, STOCHASTIC], ids=label)
def test_it_resumes_to_the_bits_of_the_functional_form(storage, tmp_path):
    optimizer = whole_and_resumed(tmp_path, "bf16-true", **storage)

    module, opt = Classifier(0).bfloat16(), sb.adamw(SCHEDULE, **storage)
    params = {name: p.detach() for name, p in module.named_parameters()}
    state = opt.init(params)
    for i, (x, y) in enumerate(list(LOADER) * EPOCHS):
        (sb.cross_entropy(module.net(x.bfloat16()), y) / 2).backward()
        if i % 2:
            assert torch.nn.utils.clip_grad_norm_(module.parameters(), CLIP) > CLIP
            grads = {name: p.grad for name, p in module.named_parameters()}
            params, state = opt.step(params, grads, state, donate=True)
            module.zero_grad()
    assert_same_bits(optimizer.master_params(), list(opt.master_params(params, state).values()))


def test_it_resumes_our_plateau_under_autocast(tmp_path):
    assert whole_and_resumed(tmp_path, "bf16-mixed", plateau=True).get_lr() == [2**-8]


def test_clipping_released_gradients_is_reported(tmp_path):
    with pytest.warns(RuntimeWarning, match="nothing is clipped"):
        fit(Classifier(0, release_gradients=True), tmp_path, "32-true", accumulate=1)


def test_asking_lightnings_wrapper_does_not_disturb_gradient_release():
    model = torch.nn.Linear(6, 2)
    optimizer = samebits.torch.AdamW(model.named_parameters(), lr=0.5, release_gradients=True)
    wrapper = LightningOptimizer(optimizer)
    for _ in range(3):
        assert wrapper.get_lr() == [0.5]
        model(INPUTS).sum().backward()
        assert model.weight.grad is None
        optimizer.step()
