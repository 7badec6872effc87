"""A small model with switches for the awkward cases, and a fit that records what happened inside backward."""

import warnings
from dataclasses import dataclass, field
from inspect import signature

import lightning.pytorch as pl
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_stable_opt import GradientRelease
from lightning_stable_opt.optim.parameters import parameters_in
from lightning_stable_opt.torch_private import step_hooks as step_hooks_of
from tests.stand_in import device
from tests.support import OPTIMIZERS, peek

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
WEIGHTS_ONLY = {"weights_only": True} if "weights_only" in signature(pl.Trainer.fit).parameters else {}
L1, L2 = "gradient_norms/l1_norm", "gradient_norms/l2_norm"


def dataset(rows=28):
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(
        torch.randn(rows, 8, generator=generator), 3 * torch.randn(rows, 8, generator=generator)
    )


class Stream(IterableDataset):
    def __iter__(self):
        return iter(dataset())


def loader(iterable=False):
    """Seven batches, so that windows of two or three leave a short last one."""
    return DataLoader(Stream() if iterable else dataset(), batch_size=4)


class Block(nn.Sequential):
    def forward(self, x):  # of our own, since torch.compile passes over torch's
        return self[1](self[0](x)).tanh()


class Behaviour:
    """The module's methods, apart from its base so that both namespaces can use them."""

    def __init__(self, optimizer="stableadamw", schedule="step", **switches):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(Block(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(2))
        self.branch = nn.Linear(8, 8)
        self.head = nn.Linear(8, 8)
        self.optimizer_name, self.schedule, self.switches = optimizer, schedule, switches
        if switches.get("tied"):
            self.head.weight = self.first.weight
            self.blocks[1][0] = self.blocks[0][0]
        if switches.get("aliased"):
            self.head.weight.data = self.first.weight.data
        if switches.get("compile_blocks"):
            for block in self.blocks:
                block.compile(backend="aot_eager")

    def forward(self, x, skip_branch=False):
        x = self.first(x)
        reentrant = self.switches.get("reentrant")
        for block in self.blocks:
            x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
        return self.head(x if skip_branch else x + self.branch(x))

    def loss(self, batch, batch_idx=0):
        x, y = batch
        skip_branch = self.switches.get("unused") and batch_idx % 3 == 1
        return (self(x, bool(skip_branch)) - y).float().square().mean()

    def training_step(self, batch, batch_idx):
        if self.switches.get("none_loss") and batch_idx == self.switches["none_loss"]:
            return None
        loss = self.loss(batch, batch_idx)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))
        if self.switches.get("saliency"):
            with torch.enable_grad():
                self.loss(batch).backward()

    def build_optimizer(self, params):
        name = self.optimizer_name
        return (
            name(params) if callable(name) else OPTIMIZERS[name](params, **self.switches.get("options", {}))
        )

    def configure_optimizers(self):
        if self.switches.get("aliased"):  # again, since a move to a device copies each by itself
            self.head.weight.data = self.first.weight.data
        params = self.head.parameters() if self.switches.get("head_only") else self.parameters()
        optimizer = self.build_optimizer(params)
        schedulers = torch.optim.lr_scheduler
        if self.schedule is None:
            return optimizer
        if self.schedule == "plateau":
            plateau = schedulers.ReduceLROnPlateau(optimizer, mode="max", patience=0, factor=0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}
        if self.schedule == "onecycle":
            scheduler = schedulers.OneCycleLR(optimizer, optimizer.param_groups[0]["lr"], total_steps=40)
        else:
            scheduler = schedulers.ExponentialLR(optimizer, 0.9)
        interval = "epoch" if self.schedule == "epoch" else "step"
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": interval}}


class Model(Behaviour, pl.LightningModule):
    pass


class Liveness:
    """Counts gradients whose memory is still allocated, each time one more is complete."""

    def __init__(self, model):
        self.most, self._storages, self._first_step = 0, [], None
        self.most_in_training, self._model = 0, model
        self.hooks = [
            param.register_post_accumulate_grad_hook(self)
            for param in model.parameters()
            if param.requires_grad
        ]

    def __call__(self, param):
        if param.grad.is_sparse:
            return
        self._storages = [each for each in self._storages if not each.expired()]
        if (storage := StorageWeakRef(param.grad.untyped_storage())) not in self._storages:
            self._storages.append(storage)
        if self._first_step is None:
            self._first_step = self._model.global_step
        if self._model.global_step > self._first_step:  # the first is watched, and keeps its gradients
            self.most = max(self.most, len(self._storages))
        if self._model.trainer.training:
            self.most_in_training = max(self.most_in_training, len(self._storages))


@dataclass
class Outcome:
    model: pl.LightningModule
    trainer: pl.Trainer
    release: GradientRelease | None
    most_alive: int = 0  # gradients at once, in any backward after the first step
    alive_by_step: list = field(default_factory=list)  # likewise, in the training backwards before each step
    warnings: list = field(default_factory=list)  # those about release
    left_at_batch_end: list = field(default_factory=list)  # gradients, after each optimizer step
    norms: list = field(default_factory=list)  # L1 and L2 after each step, or -1 if none was logged

    @property
    def weights(self):
        return self.model.state_dict()


def fit(
    model,
    release=None,
    callbacks=(),
    iterable=False,
    namespace=pl,
    ckpt_path=None,
    reverse_callbacks=False,
    **options,
):
    """Train for two epochs. `release` is None or the arguments of `GradientRelease`."""
    callback = None if release is None else GradientRelease(**release)

    class Recorder(namespace.Callback):
        def on_train_start(self, trainer, module):
            self.step = trainer.global_step

        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step != self.step:
                self.step = trainer.global_step
                outcome.alive_by_step.append(liveness.most_in_training)
                liveness.most_in_training = 0
                stepped = [param for each in trainer.optimizers for param in parameters_in(each)]
                outcome.left_at_batch_end.append(sum(peek(param) is not None for param in stepped))
                outcome.norms.append([float(trainer.callback_metrics.get(key, -1)) for key in (L1, L2)])

    callbacks = [*filter(None, [callback]), *callbacks]
    callbacks = [*(reversed(callbacks) if reverse_callbacks else callbacks), Recorder()]
    defaults = QUIET | {"max_epochs": 2, "limit_val_batches": 1, "inference_mode": False}
    trainer = namespace.Trainer(callbacks=callbacks, **device.placed(defaults | options))
    outcome = Outcome(model, trainer, callback)
    liveness = Liveness(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            trainer.fit(model, loader(iterable), loader(), ckpt_path=ckpt_path, **WEIGHTS_ONLY)
        finally:
            for hook in liveness.hooks:
                hook.remove()
    outcome.most_alive = liveness.most
    outcome.warnings = [
        str(each.message) for each in caught if "gradient release" in str(each.message).lower()
    ]
    return outcome


def leftovers(trainer):
    """Hooks and wrappers that are still in place."""
    params = trainer.lightning_module.parameters()
    step_hooks = [
        hook for each in trainer.optimizers for hooks in step_hooks_of(each).values() for hook in hooks
    ]
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    owners = (trainer, trainer.precision_plugin, trainer.strategy, trainer.fit_loop, scaler)
    return [
        *({"grad"} & vars(nn.Parameter).keys()),
        *(
            each
            for each in trainer.optimizers
            if "_stepper" in vars(each) and not hasattr(each, "grad_norms")
        ),
        *(hook for param in params for hook in (param._post_accumulate_grad_hooks or {}).values()),
        *(hook for hook in step_hooks if hook.__module__.startswith("lightning_stable_opt")),
        *(
            v
            for owner in filter(None, owners)
            for v in vars(owner).values()
            if type(v).__name__ == "_Wrapper"
        ),
    ]
