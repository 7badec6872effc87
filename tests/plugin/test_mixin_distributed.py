"""The mixin in child processes, and under the strategy that restores its optimizer early."""

import inspect
import os
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DistributedSampler

from lightning_stable_opt import GradientRelease, StableAdamW, load_config
from tests.config.training import (
    DATA,
    Handwritten,
    Model,
    SaveAfterEpoch,
    Stateful,
    assert_same_weights,
    fit,
    save_at,
)

CONFIG = {
    "optimizer": {"name": "stableadamw", "lr": 0.01, "filter_bias_norm_wd": True},
    "scheduler": {"name": "linear_decay_with_warmup"},
    "gradient_release": True,
}


@mock.patch.dict(os.environ)
def test_spawned_processes_scale_the_rate_and_count_their_own_steps(tmp_path):
    model = Model(load_config(CONFIG, ["optimizer.batch_size=256"]).resolved)
    fit(
        model,
        max_epochs=2,
        strategy="ddp_spawn",
        devices=2,
        callbacks=[SaveAfterEpoch(tmp_path / "c.ckpt")],
        default_root_dir=tmp_path,
    )
    checkpoint = torch.load(tmp_path / "c.ckpt")
    assert checkpoint["lr_schedulers"] == [{"last_epoch": 3, "total": 6}]
    assert checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(0.02 * (1 - 3 / 6))


class Sharded(Model):
    def configure_model(self):
        for layer in (self.backbone, self.classifier):
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])


@pytest.fixture
def fit_sharded():
    def run(*overrides, sharded_file, kind=Sharded, **options):
        model = kind(load_config(CONFIG, overrides).resolved)
        strategy = ModelParallelStrategy(1, 1, save_distributed_checkpoint=sharded_file)
        fit(model, max_epochs=2, strategy=strategy, devices=1, use_distributed_sampler=False, **options)
        return model

    # Lightning leaves its rendezvous in the environment, where a later test would find it.
    with mock.patch.dict(os.environ):
        yield run
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("sharded_file", [True, False])
def test_resume_under_model_parallel(fit_sharded, sharded_file, tmp_path):
    path = tmp_path / "c.ckpt"
    whole = fit_sharded(sharded_file=sharded_file, callbacks=[SaveAfterEpoch(path)])
    changes = ("optimizer.lr=0.1", "scheduler.alpha_f=0.5")
    with pytest.warns(UserWarning, match="checkpoint's hyperparameters win"):
        resumed = fit_sharded(*changes, sharded_file=sharded_file, ckpt_path=path)
    for ours, theirs in zip(resumed.parameters(), whole.parameters(), strict=True):
        assert torch.equal(ours.full_tensor(), theirs.full_tensor())
    restarted = fit_sharded(*changes, "restart_override=true", sharded_file=sharded_file, ckpt_path=path)
    assert restarted.first_rates() == pytest.approx([0.1 * (1 - t / 24) for t in range(6, 12)])


@pytest.mark.parametrize("groups", ["[]", "[{match: back*, lr_scale: 0.1}]"])
@pytest.mark.parametrize("filtered", [False, True])
def test_an_ordinary_checkpoint_resumes_under_model_parallel(fit_sharded, groups, filtered, tmp_path):
    overrides = (f"optimizer.groups={groups}", f"optimizer.filter_bias_norm_wd={filtered}")
    whole = Model(load_config(CONFIG, overrides).resolved)
    fit(whole, max_epochs=2, callbacks=[SaveAfterEpoch(tmp_path / "c.ckpt")])
    resumed = fit_sharded(*overrides, sharded_file=False, ckpt_path=tmp_path / "c.ckpt")
    assert list(resumed.rates) == list(range(6, 12)) and resumed.kept_gradients == {False}
    assert (
        not {"load_checkpoint", "load_model_state_dict", "teardown"} & vars(resumed.trainer.strategy).keys()
    )
    for ours, theirs in zip(resumed.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor(), theirs, rtol=0, atol=1e-6)


@pytest.mark.parametrize("hook", ["on_fit_start", "on_load_checkpoint", "on_train_batch_end"])
def test_a_failed_resume_leaves_the_strategy_as_it_was(fit_sharded, hook, tmp_path):
    def fail(module, *_):
        trainers.append(module.trainer)
        raise InterruptedError

    trainers, path, plain = [], tmp_path / "c.ckpt", ("gradient_release=false", "grad_norms=false")
    fit_sharded(*plain, sharded_file=False, callbacks=[SaveAfterEpoch(path)])
    with mock.patch.object(Sharded, hook, fail), pytest.raises(InterruptedError):
        fit_sharded(*plain, sharded_file=False, ckpt_path=path)
    (trainer,) = trainers
    assert len(trainer.optimizers) == 1
    for owner in (trainer, trainer.fit_loop, trainer.strategy, trainer.precision_plugin):
        assert not [name for name in vars(owner) if inspect.isfunction(getattr(type(owner), name, None))]


def test_shards_merged_into_one_file_resume(fit_sharded, tmp_path):
    whole = fit_sharded(sharded_file=True, callbacks=[SaveAfterEpoch(folder := tmp_path / "shards")])
    dcp_to_torch_save(folder, path := tmp_path / "merged.ckpt")
    merged = torch.load(path) | torch.load(folder / "meta.pt")
    torch.save(merged | {"optimizer_states": [merged["optimizer_0"]]}, path)
    resumed = fit_sharded(sharded_file=False, ckpt_path=path)
    for ours, theirs in zip(resumed.parameters(), whole.parameters(), strict=True):
        assert torch.equal(ours.full_tensor(), theirs.full_tensor())


@pytest.mark.usefixtures("fit_sharded")
@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_a_group_in_another_order_than_the_models_resumes(state_dtype, tmp_path):
    class Backwards(Handwritten):
        configure_model = Sharded.configure_model

    def configure(module):
        groups = [{"params": [p for p in module.parameters() if p.ndim == ndim][::-1]} for ndim in (2, 1)]
        return StableAdamW(groups, lr=0.01, state_dtype=state_dtype)

    def train(*callbacks, **options):
        strategy = ModelParallelStrategy(1, 1, save_distributed_checkpoint=False)
        options |= {"strategy": strategy, "devices": 1, "use_distributed_sampler": False}
        fit(model := Backwards(configure), max_epochs=2, callbacks=[GradientRelease(), *callbacks], **options)
        return [param.full_tensor() for param in model.parameters()]

    whole = train(SaveAfterEpoch(tmp_path / "c.ckpt"))
    torch.testing.assert_close(train(ckpt_path=tmp_path / "c.ckpt"), whole, rtol=0, atol=0)


def test_a_checkpoint_with_objects_resumes_just_where_lightning_would_load_it(fit_sharded, tmp_path):
    def resumed_steps(filtered):
        path, override = tmp_path / f"{filtered}.ckpt", f"optimizer.filter_bias_norm_wd={filtered}"
        fit(Model(load_config(CONFIG, [override]).resolved), max_epochs=2, callbacks=[SaveAfterEpoch(path)])
        torch.save(torch.load(path) | {"folder": tmp_path}, path)
        try:
            return list(fit_sharded(override, sharded_file=False, ckpt_path=path).rates)
        except pickle.UnpicklingError:
            return "refused"

    # Lightning's versions differ in whether they take objects.
    assert resumed_steps(True) == resumed_steps(False)


@pytest.mark.parametrize("sharded_file", [True, False])
def test_other_groups_and_schedulers_resume_under_model_parallel(fit_sharded, sharded_file, tmp_path):
    options = {"sharded_file": sharded_file, "ckpt_path": (path := tmp_path / "c.ckpt")}
    whole = fit_sharded(sharded_file=sharded_file, callbacks=[SaveAfterEpoch(path)])
    groups = "optimizer.groups=[{match: back*}]"
    for changes, count in (["scheduler=null"], 2), ([groups], 2), ([groups, "restart_override=true"], 4):
        resumed = fit_sharded(*changes, **options)
        assert len(resumed.rates[6]) == count and resumed.kept_gradients == {False}
        for ours, theirs in zip(resumed.parameters(), whole.parameters(), strict=True):
            assert torch.equal(ours.full_tensor(), theirs.full_tensor())


def test_shards_restore_the_state_of_what_is_frozen_for_now(fit_sharded, tmp_path):
    def configure(module):
        module.backbone.requires_grad_(not (tmp_path / "c.ckpt").exists())
        return StableAdamW(module.parameters(), lr=0.01)

    class Thawing(Handwritten):
        configure_model = Sharded.configure_model

        def on_train_start(self):
            self.requires_grad_(True)

    options = {"kind": lambda _: Thawing(configure), "sharded_file": True}
    whole = fit_sharded(**options, callbacks=[GradientRelease(), SaveAfterEpoch(tmp_path / "c.ckpt")])
    resumed = fit_sharded(**options, callbacks=[GradientRelease()], ckpt_path=tmp_path / "c.ckpt")
    assert torch.equal(resumed.backbone.weight.full_tensor(), whole.backbone.weight.full_tensor())


class Wide(Sharded):
    """With a matrix that is large enough for 8-bit state."""

    def __init__(self, optimizer_config):
        super().__init__(optimizer_config)
        self.backbone = torch.nn.Sequential(
            torch.nn.Linear(4, 70), torch.nn.Linear(70, 70), torch.nn.Linear(70, 4)
        )


@pytest.mark.parametrize("sharded_file", [True, False])
@pytest.mark.filterwarnings("error:state_dtype")
def test_entries_in_8_bits_resume_under_model_parallel(fit_sharded, sharded_file, tmp_path):
    def train(state_dtype, **options):
        ours = {"optimizer": {"name": "stableadamw", "lr": 0.01, "state_dtype": state_dtype}}
        entries = {"head": {"match": "class*", "optimizer": {"name": "rmsprop"}}, "rest": ours}
        overrides = "optimizer=null", f"optimizers={entries}", "restart_override=true"
        model = fit_sharded(*overrides, kind=Wide, sharded_file=sharded_file, **options)
        moment = model.trainer.optimizers[0].state[model.backbone[1].weight]["exp_avg"]
        assert moment.dtype is getattr(torch, state_dtype)
        return [param.full_tensor() for param in model.parameters()]

    whole = train("int8", callbacks=[SaveAfterEpoch(path := tmp_path / "c.ckpt")])
    torch.testing.assert_close(train("int8", ckpt_path=path), whole, rtol=0, atol=0)
    torch.testing.assert_close(train("float32", ckpt_path=path), whole, rtol=0, atol=3e-3)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_checkpoint_of_0_1_0_with_torchs_adamw_replaced_by_ours_resumes(sharded, fit_sharded):
    path = Path(__file__).parent / "fixtures" / "replaced_adamw.ckpt"
    section = {"_target_": "torch.optim.AdamW", "lr": 0.01, "filter_bias_norm_wd": True}
    fit(whole := Model({"optimizer": section}), max_epochs=2)
    if sharded:
        resumed = fit_sharded(f"optimizer={section}", "scheduler=null", sharded_file=False, ckpt_path=path)
    else:
        fit(resumed := Model({"optimizer": section, "gradient_release": True}), max_epochs=2, ckpt_path=path)
    assert type(resumed.trainer.optimizers[0]).__name__ == "StableAdamW" and list(resumed.rates) == list(
        range(6, 12)
    )
    for ours, theirs in zip(resumed.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor() if sharded else ours, theirs)


def test_a_stateful_loader_keeps_its_position_under_model_parallel(fit_sharded, tmp_path):
    saving = {"enable_checkpointing": True, "callbacks": [save_at(4, tmp_path)]}
    fit_sharded(sharded_file=False, data=Stateful(), **saving)
    fit_sharded(sharded_file=False, data=(data := Stateful()), ckpt_path=tmp_path / "step=4.ckpt")
    assert data.given == [4, 5, *range(6)]


ENTRIES = {
    "optimizers": {
        "hidden": {"ndim": 2, "optimizer": {"name": "rmsprop", "momentum": 0.9}},
        "rest": {"optimizer": {"name": "stableadamw", "lr": 0.01}},
    },
    "scheduler": {"name": "linear_decay_with_warmup"},
}


@mock.patch.dict(os.environ)
def test_entries_are_released_under_ddp(tmp_path):
    model = Model({**ENTRIES, "gradient_release": {"strict": True}})
    fit(model, max_epochs=1, strategy="ddp_spawn", devices=2, default_root_dir=tmp_path)
    # Two ranks with four rows each see what one does with eight, in the sampler's order.
    order = list(DistributedSampler(DATA, num_replicas=1, rank=0))
    fit(alone := Model(ENTRIES), DATA[order], max_epochs=1, accumulate_grad_batches=2)
    assert_same_weights(model, alone, 1e-5)


@pytest.mark.parametrize("sharded_file", [True, False])
def test_entries_resume_under_model_parallel(fit_sharded, sharded_file, tmp_path):
    entries, path = ("optimizer=null", f"optimizers={ENTRIES['optimizers']}"), tmp_path / "c.ckpt"
    whole = fit_sharded(*entries, sharded_file=sharded_file, callbacks=[SaveAfterEpoch(path)])
    resumed = fit_sharded(*entries, sharded_file=sharded_file, ckpt_path=path)
    assert resumed.kept_gradients == {False} and len(resumed.rates) == 6
    for ours, theirs in zip(resumed.parameters(), whole.parameters(), strict=True):
        assert torch.equal(ours.full_tensor(), theirs.full_tensor())
