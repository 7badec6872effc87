"""Gradients kept in 8 bits: any code runs, frees its gradients, and moves as the ordinary run does."""

import logging
import math
from functools import partial

import lightning.pytorch as pl
import pytest
import pytorch_optimizer
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_stable_opt import GradientRelease, GradNormMonitor, SkipSpikes, StableAdamW
from lightning_stable_opt.optim.compressed import GradientStore
from tests.plugin.harness import QUIET, Model, fit, leftovers
from tests.plugin.test_exactness import (
    BY_NORM,
    BY_VALUE,
    OwnStep,
    OwnStrategy,
    clip_by_hand,
    halve_gradients,
    scaled,
    step_after_the_closure,
    with_hook,
)
from tests.plugin.test_other_optimizers import GlobalClip
from tests.plugin.test_unusual_optimizers import WithoutHooks
from tests.support import OPTIMIZERS, TORCH_OPTIMIZERS, assert_same, peek

INEXACT, ALWAYS = {"exact": False}, {"exact": False, "compress": True}
THREE = {"accumulate_grad_batches": 3}
SGD = partial(torch.optim.SGD, lr=0.02, momentum=0.5)  # which, unlike Adam, shows a gradient's size
ADAMW = partial(torch.optim.AdamW, lr=0.002, fused=True)


class Wide(Model):
    """Its `blocks` are large enough to be coded."""

    def __init__(self, optimizer=SGD, **switches):
        super().__init__(optimizer, None, **switches)
        self.first, self.head = nn.Linear(8, 64), nn.Linear(64, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(4))
        self.branch = nn.Linear(64, 64)


def moves(model):
    start = Wide().state_dict()
    return {name: value.float() - start[name].to(value).float() for name, value in model.state_dict().items()}


def compare(build, release=INEXACT, options=dict, slack=0.02, alive=1):
    """Each tensor ends within `slack` of its way from the ordinary run's, but not on it."""
    ours = fit(build(), release, max_epochs=1, **options())
    ordinary = options()
    theirs = fit(build(), None, [GradNormMonitor(), *ordinary.pop("callbacks", ())], max_epochs=1, **ordinary)
    for (name, move), wanted in zip(moves(ours.model).items(), moves(theirs.model).values(), strict=True):
        assert (move - wanted).norm() <= slack * wanted.norm(), name
    assert not ours.model.branch.weight.equal(theirs.model.branch.weight)
    torch.testing.assert_close(ours.norms, theirs.norms, rtol=slack, atol=0, equal_nan=True)
    status = ours.release.status
    assert status.mode == "compressed" and status.active and not ours.warnings and not leftovers(ours.trainer)
    assert ours.most_alive <= alive and theirs.most_alive >= 12
    return ours


SETTINGS = {
    "clipping and accumulation": lambda: {"gradient_clip_val": 0.5} | THREE,
    "a limit that never binds": lambda: {"gradient_clip_val": 1e4} | THREE,
    "by value": lambda: {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"} | THREE,
    "iterable": lambda: {"iterable": True} | THREE,
    "16-mixed": lambda: scaled(gradient_clip_val=0.5, accumulate_grad_batches=2),
    "bf16-mixed": lambda: {"precision": "bf16-mixed", "gradient_clip_val": 0.5} | THREE,
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("optimizer", [SGD, "lars"], ids=["torch's", "ours"])
def test_the_trainers_settings(optimizer, setting):
    ours = compare(partial(Wide, optimizer, unused=True), ALWAYS, SETTINGS[setting])
    assert not any(ours.left_at_batch_end)
    assert ours.release.status.peak_gradient_bytes < 0.55 * ours.release.status.gradient_bytes
    assert ours.release.status.saved_bytes > 0.45 * ours.release.status.gradient_bytes


@pytest.mark.parametrize("name", ["AdamW, foreach", "Adafactor", "SGD, Nesterov", "Muon"])
def test_torchs_optimizers_need_no_rule_for_accumulation(name):
    if name not in TORCH_OPTIMIZERS:
        pytest.skip("this torch has no Muon")
    ours, theirs = (
        fit(Wide(TORCH_OPTIMIZERS[name]), each, max_epochs=1, **THREE) for each in (INEXACT, None)
    )
    loss, wanted = (float(each.trainer.callback_metrics["val_loss"]) for each in (ours, theirs))
    assert loss == pytest.approx(wanted, rel=0.01) and ours.most_alive == 1 and not ours.warnings


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(GlobalClip, lr=0.05),
        lambda params: type(
            "Hookless", (WithoutHooks,), {"__init__": lambda s: vars(s).update(inner=SGD(params))}
        )(),
    ],
    ids=["global", "a wrapper"],
)
@pytest.mark.parametrize("options", [dict, scaled])
def test_an_optimizer_that_needs_all_gradients_gets_them_at_the_step(optimizer, options):
    compare(partial(Wide, optimizer), INEXACT, options)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda params: torch.optim.LBFGS(params, 0.1, max_iter=2),
        partial(pytorch_optimizer.Prodigy, lr=30),
        lambda params: OwnStep(params, 0.002),
        with_hook("step_post_hook"),
    ],
    ids=["LBFGS", "Prodigy", "a subclass", "a hook"],
)
def test_particular_optimizers_learn_as_usual(optimizer):
    ours, theirs = (fit(Wide(optimizer), each, max_epochs=1) for each in (INEXACT, None))
    loss, wanted = (float(each.trainer.callback_metrics["val_loss"]) for each in (ours, theirs))
    assert loss == pytest.approx(wanted, rel=0.02) and ours.release.status.mode == "compressed"
    assert ours.trainer.optimizers[0].defaults.get("seen", True) and ours.most_alive == 1


def edit_one(module, *_):
    module.branch.weight.grad[:32] *= 3


def replace_one(module, *_):
    module.blocks[0][0].weight.grad = torch.full((64, 64), 0.01)
    module.blocks[1][0].weight.grad = None


def skip_every_other_step(module, optimizer):
    if module.global_step % 2:
        optimizer.zero_grad()


def add_a_penalty(module, *_):
    module.blocks[2][0].weight.square().sum().backward()


def with_a_hook_in_backward(module, stage):
    def halve(*_):
        if module.trainer.training:
            module.branch.weight.grad.mul_(0.5)

    module.blocks[0].register_full_backward_hook(halve)


def clear_to_zeros(module, epoch, batch_idx, optimizer):
    optimizer.zero_grad(set_to_none=False)


HOOKS = {
    "an edit of all": ({"on_before_optimizer_step": halve_gradients}, 1),
    "an edit of one": ({"on_before_optimizer_step": edit_one}, 1),
    "an edit in each micro-batch": ({"on_after_backward": edit_one}, 2),
    "assignments": ({"on_before_optimizer_step": replace_one}, 1),
    "clip_grad_norm_": ({"configure_gradient_clipping": clip_by_hand}, 1),
    "zero_grad before the step": ({"on_before_optimizer_step": skip_every_other_step}, 1),
    "a backward of its own": ({"on_after_backward": add_a_penalty}, 2),
    "an edit inside backward": ({"setup": with_a_hook_in_backward}, 2),
    "its own optimizer_step": ({"optimizer_step": step_after_the_closure}, 1),
    "clearing to zeros": ({"optimizer_zero_grad": clear_to_zeros}, 14),
    "never clearing": ({"optimizer_zero_grad": lambda *_: None}, 14),
}


@pytest.mark.parametrize("name", HOOKS)
def test_the_users_edits_count(name):
    methods, alive = HOOKS[name]
    kind = type("Custom", (Wide,), methods)
    compare(kind, INEXACT, lambda: {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}, alive=alive)


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_before_zero_grad"])
def test_after_the_step_a_hook_finds_the_clipped_gradient(hook):
    def look(module, *_):
        if (grad := module.branch.weight.grad) is not None:
            seen.append(grad.clone())

    seen = []
    compare(type("Custom", (Wide,), {hook: look}), INEXACT, lambda: {"gradient_clip_val": 0.1}, alive=2)
    half = len(seen) // 2
    assert half >= 6 and all(
        (a - b).norm() < 0.03 * b.norm() for a, b in zip(seen[:half], seen[half:], strict=True)
    )


def read_all(module, *_):
    module.norms = grad_norm(module, 2)
    module.most_decoded = sum(peek(param) is not None for param in module.parameters())


def edit_through_data(module, *_):
    for param in module.parameters():
        param.grad.data.mul_(0.5)


def edit_later(module, *_):
    view, whole = module.branch.weight.grad[:32], module.blocks[0][0].weight.grad
    read_all(module)
    view *= 3
    whole *= 0.1
    assert module.blocks[0][0].weight.grad is whole


@pytest.mark.parametrize("hook", [read_all, edit_through_data, edit_later])
def test_a_gradient_that_is_only_read_is_freed_again_and_the_figures_show_the_others(hook, caplog):
    kind = type("Custom", (Wide,), {"on_before_optimizer_step": hook})
    with caplog.at_level(logging.INFO, "lightning_stable_opt"):
        ours = compare(kind, INEXACT, SETTINGS["clipping and accumulation"])
    status, decodes_all = ours.release.status, hook is edit_through_data
    assert (status.saved_bytes == 0) == ("nearly all are whole" in caplog.text) == decodes_all
    if hook is read_all:
        assert ours.model.most_decoded <= 2
        assert_same(
            ours.weights,
            fit(Wide(), INEXACT, max_epochs=1, **SETTINGS["clipping and accumulation"]()).weights,
        )


def tiled(module, x, skip_branch):
    """As a tiled MLP does, it runs a backward of its own for each slice of the batch."""

    def through(rows):
        for block in module.blocks:
            rows = block(rows)
        return rows + module.branch(rows)

    return module.head(
        torch.cat([checkpoint(through, rows, use_reentrant=True) for rows in module.first(x).chunk(2)])
    )


def test_a_backward_that_delivers_in_parts():
    compare(type("Tiled", (Wide,), {"forward": tiled}))


class Manual(Wide):
    """Two optimizers, two backwards for each step, clipping by hand, and no marks."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        rest = [param for name, param in self.named_parameters() if not name.startswith("blocks")]
        return [SGD(self.blocks.parameters()), OPTIMIZERS["lars"](rest)]

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            for weight in 1, 0.3:
                self.manual_backward(weight * self.loss(batch))
            self.clip_gradients(optimizer, 0.3, "norm")
            optimizer.step()


def test_manual_optimization_needs_no_marks():
    compare(Manual)


def test_a_gradient_with_a_graph_keeps_it():
    def backward(module, loss):
        loss.backward(create_graph=True)
        assert module.branch.weight.grad.requires_grad

    kind = type("SecondOrder", (Wide,), {"backward": backward})
    assert_same(fit(kind(), ALWAYS, max_epochs=1).weights, fit(kind(), max_epochs=1).weights)


@pytest.mark.parametrize("optimizer", ["stableadamw", ADAMW, SGD])
def test_an_overflow_skips_the_whole_step_and_lowers_the_scale(optimizer):
    def overflow(module, stage):
        module.branch.weight.register_hook(
            lambda g: g * math.inf if module.trainer.fit_loop.batch_idx == 2 else g
        )

    class Note(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            after.append((module.head.weight.clone(), scaler.get_scale()))

    after, scaler = [], torch.amp.GradScaler("cpu", init_scale=64.0)
    plugins = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    model = type("Overflowing", (Wide,), {"setup": overflow})(optimizer)
    outcome = fit(model, ALWAYS, [Note()], max_epochs=1, plugins=plugins, accumulate_grad_batches=2)
    moved = [not a.equal(b) for (a, _), (b, _) in zip(after[1::2], [*after[3::2], after[6]], strict=True)]
    assert moved == [False, True, True] and [scale for _, scale in after] == [64] * 3 + [32] * 4
    assert [math.isfinite(l2) for _, l2 in outcome.norms] == [True, False, True, True]


def test_a_fused_step_under_a_scaler_is_unscaled_once():
    compare(partial(Wide, partial(SGD, fused=True, momentum=0)), ALWAYS, scaled)


class Weighted(pl.LightningModule):
    """Each micro-batch has a direction of its own, and counts by its tokens."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4, 4096))

    def training_step(self, number):
        return self.weight[number].sum() * [500, 10, 10, 10][number]

    def configure_optimizers(self):
        return StableAdamW(self.parameters(), update_clipping=False)


def weight_of_the_long_batch(callbacks, steps=3, **fit_options):
    model, options = Weighted(), {"gradient_clip_val": 1.0, "accumulate_grad_batches": 4}
    trainer = pl.Trainer(max_steps=steps, callbacks=callbacks, **QUIET | options)
    trainer.fit(model, list(range(4)), **fit_options)
    moment = trainer.optimizers[0].state[model.weight]["exp_avg"].mean(1)
    return float(moment[0] / moment[1]), trainer


def test_micro_batches_keep_their_weights_and_without_compression_a_warning_says_that_they_do_not(recwarn):
    for release in GradientRelease(exact=False), GradientRelease(exact=False, compress=True):
        assert weight_of_the_long_batch([release])[0] == pytest.approx(50, rel=0.01)
    assert not [each for each in recwarn if "clipped" in str(each.message)]
    assert weight_of_the_long_batch([GradientRelease(exact=False, compress=False)], 6)[0] < 2
    (warning,) = (str(each.message) for each in recwarn if "clipped" in str(each.message))
    assert "compress=True" in warning


def test_a_run_that_began_before_compression_keeps_its_rule_in_later_checkpoints_too(tmp_path):
    _, trainer = weight_of_the_long_batch([GradientRelease(exact=False, compress=False)], 1)
    trainer.save_checkpoint(path := tmp_path / "saved.ckpt")
    saved = torch.load(path)
    record = saved["lightning_stable_opt_release"]
    del record["keeps_old_rule"], record["problems"]
    record["version"] = 1
    torch.save(saved, path)
    for steps, compress, mode in (2, None, "released"), (3, None, "released"), (4, True, "compressed"):
        release = GradientRelease(exact=False, compress=compress)
        weight_of_the_long_batch([release], steps, ckpt_path=path)[1].save_checkpoint(path)
        assert release.status.mode == mode


def hidden_edit(module):
    module.branch.weight.__getattribute__("gr" + "ad"[:2]).mul_(0.5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Wide, BY_NORM | THREE),
        (Manual, {}),
        (type("Unseen", (Wide,), {"on_after_backward": hidden_edit}), {}),
    ],
)
def test_a_resume_is_bit_for_bit(kind, options, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = fit(kind(), INEXACT, [saver], enable_checkpointing=True, **options)
    resumed = fit(kind(), INEXACT, ckpt_path=tmp_path / "epoch=0.ckpt", **options)
    assert_same(resumed.weights, whole.weights)
    assert resumed.release.status.mode == "compressed"


def test_no_two_roundings_of_a_tensor_share_their_seed(monkeypatch):
    seeds, add = [], GradientStore.add
    monkeypatch.setattr(GradientStore, "add", lambda *args: (seeds.extend(args[3]), add(*args)))
    fit(Manual(), INEXACT, max_epochs=1)
    assert len(seeds) == 7 * 4 * 14 and len(set(seeds)) == len(seeds)


def test_skip_spikes_leaves_out_a_whole_step_for_one_layers_gradient():
    def fault(module, stage):
        module.branch.weight.register_hook(lambda g: g * 1e4 if module.global_step == 12 else g)

    outcomes = [
        fit(type("Faulty", (Wide,), {"setup": fault})(), each, [SkipSpikes()]) for each in (ALWAYS, None)
    ]
    assert [each.trainer.callback_metrics["skipped_spikes"] for each in outcomes] == [1, 1]
    assert_same(*(each.weights for each in outcomes), 2e-3)


@pytest.mark.parametrize("options", [{}, BY_NORM, BY_VALUE | THREE, THREE])
def test_where_release_has_a_rule_nothing_is_compressed(options):
    ours, before = (fit(Wide("stableadamw"), INEXACT | each, **options) for each in ({}, {"compress": False}))
    assert_same(ours.weights, before.weights)
    assert ours.release.status.mode == "released"


def test_where_it_cannot_lower_the_peak_it_is_off_and_says_so():
    def build():
        torch.compiler.reset()
        model = Wide()
        model.forward = torch.compile(model.forward, backend="aot_eager")
        return model

    options = {"max_epochs": 1, "limit_val_batches": 0}
    outcome = fit(build(), ALWAYS, **options)
    assert_same(outcome.weights, fit(Wide(), **options).weights, 1e-6)
    assert outcome.release.status.mode == "ordinary" and outcome.warnings[0].count("Compile each block") == 1
    assert fit(build(), ALWAYS, **options | THREE).release.status.mode == "compressed"  # the sum is smaller


def test_an_unknown_strategy_gets_the_ordinary_step_and_no_advice_that_is_set_already():
    outcome = fit(Wide(), INEXACT, strategy=OwnStrategy("cpu"), **BY_NORM | THREE)
    assert_same(outcome.weights, fit(Wide(), **BY_NORM | THREE).weights)
    assert "OwnStrategy" in outcome.warnings[0] and "exact=False" not in outcome.warnings[0]


def test_without_accumulation_the_codes_are_gone_before_the_next_forward(monkeypatch):
    stores, held, start = [], [], GradientStore.__init__
    monkeypatch.setattr(GradientStore, "__init__", lambda store: (stores.append(store), start(store))[1])
    model = Wide()
    model.first.register_forward_hook(lambda *_: held.append(stores[0].nbytes) if model.training else None)
    fit(model, ALWAYS, max_epochs=1)
    assert held == [0] * 7 and stores[0].nbytes == 0 and peek(model.branch.weight) is None


def test_it_needs_exact_false():
    with pytest.raises(ValueError, match="needs exact=False"):
        GradientRelease(compress=True)
    with pytest.raises(ValueError, match="compress"):
        GradientRelease(exact=False, compress="yes")
