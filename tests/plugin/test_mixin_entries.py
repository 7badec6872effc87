"""`optimizers`: several entries under a real Trainer, against torch's own optimizers stepped by hand."""

import copy
import pickle

import pytest
import torch
import yaml
from lightning.pytorch.callbacks import BaseFinetuning, LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from torch.nn.utils import parameters_to_vector
from torch.optim import lr_scheduler

from lightning_stable_opt import ConfigError, GradientRelease, load_config
from tests.config.training import DATA, Model, SaveAfterEpoch, assert_same_weights, fit

pytestmark = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from 2.9 on")

CONFIG = {
    "optimizers": {
        "hidden": {
            "match": "backbone.*",
            "ndim": 2,
            "optimizer": {"name": "muon", "lr": 0.02},
            "scheduler": {"name": "ExponentialLR", "gamma": 0.5},
        },
        "rest": {"optimizer": {"_target_": "torch.optim.AdamW", "lr": 0.01}},
    },
    "scheduler": {"name": "constant_with_warmup", "t_warmup": 4},
}
OURS = "optimizers.rest.optimizer={name: stableadamw, lr: 0.01, filter_bias_norm_wd: true}"
RELEASE = "gradient_release={strict: true}"


def changed(*overrides):
    return load_config(CONFIG, overrides).resolved


def release_of(trainer):
    return next(each for each in trainer.callbacks if isinstance(each, GradientRelease))


def rates_of(trainer):
    return {group["name"]: group["lr"] for each in trainer.optimizers for group in each.param_groups}


def by_hand(clip=None, accumulate=1):
    """Two epochs without Lightning. Returns the model, and the last step's norm before clipping."""
    model = Model()
    muon = torch.optim.Muon([model.backbone.weight], lr=0.02)
    adamw = torch.optim.AdamW([model.backbone.bias, *model.classifier.parameters()], lr=0.01)
    halving = lr_scheduler.ExponentialLR(muon, 0.5)
    warming = lr_scheduler.LambdaLR(adamw, lambda t: min(1, t / 4))
    for _ in range(2):
        for window in DATA.split(4 * accumulate):
            model.zero_grad()
            for batch in window.split(4):
                loss = (model.classifier(model.backbone(batch).tanh()) - batch).square().mean()
                (loss / accumulate).backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf"))
            for each in (muon, adamw, warming):
                each.step()
        halving.step()
    return model, norm


@pytest.mark.parametrize("release", ["false", "{strict: true, two_pass: true}"])
@pytest.mark.parametrize(("clip", "accumulate"), [(None, 1), (0.1, 1), (None, 3)])
def test_muon_with_adamw_equals_the_two_stepped_by_hand(release, clip, accumulate):
    model = Model(changed(f"gradient_release={'true' if release != 'false' and accumulate > 1 else release}"))
    trainer = fit(model, max_epochs=2, gradient_clip_val=clip, accumulate_grad_batches=accumulate)
    expected, norm = by_hand(clip, accumulate)
    assert_same_weights(model, expected)
    assert trainer.global_step == 12 // accumulate
    assert trainer.callback_metrics["gradient_norms/l2_norm"] == pytest.approx(norm.item(), rel=1e-5)
    assert release == "false" or release_of(trainer).status.active


@pytest.mark.parametrize("hidden", ["{name: muon}", "{name: lars, weight_decay: 0.1, trust_coeff: 1e-4}"])
def test_release_changes_neither_weights_nor_logs_of_our_optimizers(hidden):
    overrides = OURS, f"optimizers.hidden.optimizer={hidden}"
    plain, released = Model(changed(*overrides)), Model(changed(*overrides, RELEASE))
    logs = [fit(model, max_epochs=2, log_every_n_steps=1).callback_metrics for model in (plain, released)]
    assert_same_weights(released, plain)
    assert released.kept_gradients == {False}
    ratio = "rms_max" if "muon" in hidden else "trust_ratio_max"
    for key in ("l1_norm", "l2_norm", ratio):
        torch.testing.assert_close(logs[0][f"gradient_norms/{key}"], logs[1][f"gradient_norms/{key}"])
    assert "muon" in hidden or logs[0][f"gradient_norms/{ratio}"] < 0.01  # not the other entry's RMS


def test_two_passes_keep_a_nan_from_all_entries_if_only_one_would_skip_it():
    model = Model(changed(OURS, "gradient_release={two_pass: true}"))
    model.classifier.bias.register_hook(lambda grad: grad * torch.nan if model.global_step == 2 else grad)
    with pytest.warns(UserWarning, match="A gradient of step 2 was NaN"):
        trainer = fit(model, max_steps=4, gradient_clip_val=0.1)
    assert all(param.isfinite().all() for param in model.parameters())
    assert trainer.optimizers[0].state[model.classifier.weight]["step"] == 3


def test_one_pass_clips_with_any_entries_and_accumulates_where_each_can():
    inexact = OURS, "gradient_release={exact: false}"
    trainer = fit(Model(changed(*inexact)), max_epochs=1, gradient_clip_val=0.1)
    assert release_of(trainer).status.active
    trainer = fit(Model(changed(*inexact)), max_epochs=1, accumulate_grad_batches=2)
    assert release_of(trainer).status.mode == "compressed"
    with pytest.warns(
        UserWarning, match="in 'hidden', Muon has no rule for it: use StableAdamW, LARS, or SGD"
    ):
        fit(
            Model(changed(OURS)),
            callbacks=[GradientRelease(exact=False, compress=False)],
            max_epochs=1,
            accumulate_grad_batches=2,
        )

    # SGD is linear in its gradients, so accumulating in its buffer changes only the rounding.
    sgd = [
        "optimizers.hidden.optimizer={_target_: SGD, momentum: 0.9, lr: 0.1}",
        "optimizers.rest.optimizer={name: sgd, momentum: 0.9, lr: 0.1}",
    ]
    plain, released = Model(changed(*sgd)), Model(changed(*sgd, "gradient_release={exact: false}"))
    for model in (plain, released):
        fit(model, max_epochs=2, accumulate_grad_batches=3)
    assert released.kept_gradients == {False}
    assert_same_weights(released, plain, 1e-6)


def test_an_entry_that_needs_all_gradients_is_named():
    config = changed(
        "optimizers.hidden.optimizer={_target_: pytorch_optimizer.Prodigy}", "gradient_release=true"
    )
    with pytest.warns(UserWarning, match="holds Prodigy in 'hidden', which"):
        assert not release_of(fit(Model(config), max_steps=2)).status.active


def test_each_group_has_one_name_in_the_logs(tmp_path):
    monitor = LearningRateMonitor(log_momentum=True, log_weight_decay=True)
    config = changed(
        OURS, "optimizers.rest.optimizer.groups=[{match: class*weight, name: head, lr_scale: 2}]"
    )
    fit(Model(config), max_epochs=1, logger=CSVLogger(tmp_path), log_every_n_steps=1, callbacks=[monitor])
    last = {name: rates[-1] for name, rates in monitor.lrs.items()}
    assert last == {
        "lr-Combined/hidden": 0.02,
        "lr-Combined/rest_no_decay": 0.01,
        "lr-Combined/rest/head": 0.02,
    }


def test_a_probe_waits_for_a_plateau_while_the_rest_follows_its_curve():
    plateau = "{name: ReduceLROnPlateau, monitor: loss, patience: 0, threshold: 0.99}"
    trainer = fit(Model(changed(f"optimizers.hidden.scheduler={plateau}")), max_epochs=2)
    assert rates_of(trainer) == pytest.approx({"hidden": 0.002, "rest": 0.01})


class Manual(Model):
    steps_schedulers = True

    def __init__(self, optimizer_config):
        super().__init__(optimizer_config)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers():
            optimizer.step()
        halving, warming = self.lr_schedulers()
        for scheduler in [warming, *[halving] * self.trainer.is_last_batch] * self.steps_schedulers:
            scheduler.step()


def test_manual_optimization_gets_them_one_by_one():
    trainer = fit(model := Manual(CONFIG), max_epochs=2)
    assert [type(each) for each in trainer.optimizers] == [torch.optim.Muon, torch.optim.AdamW]
    assert_same_weights(model, by_hand()[0])
    # Lightning counts each optimizer's step, so this is 4 batches, and the end of the schedule.
    trainer = fit(Manual(changed("scheduler={name: linear_decay_with_warmup, alpha_f: 0.5}")), max_steps=8)
    assert rates_of(trainer)["rest"] == 0.005
    model.steps_schedulers = False
    with pytest.warns(UserWarning, match="scheduler: this schedule has not advanced"):
        fit(model, max_epochs=4)


@pytest.mark.parametrize("kind", [Model, Manual])
def test_resume(kind, tmp_path):
    def resumed(*overrides):
        model = kind(changed(*base, *overrides))
        fit(model, max_epochs=3, ckpt_path=tmp_path / "c.ckpt")
        return model

    base = OURS, "scheduler={name: cosine_with_warmup}", f"gradient_release={kind is Model}"
    fit(whole := kind(changed(*base)), max_epochs=3, callbacks=[SaveAfterEpoch(tmp_path / "c.ckpt")])
    assert_same_weights(resumed(), whole)
    with pytest.warns(UserWarning, match=r"optimizers\.hidden\.optimizer\.lr: 0\.02 -> 1\)"):
        assert_same_weights(resumed("optimizers.hidden.optimizer.lr=1"), whole)
    regrouped = "restart_override=true", "optimizers.rest.optimizer.groups=[{match: backbone.bias}]"
    assert_same_weights(resumed(*regrouped), whole)
    with pytest.warns(UserWarning, match="moved to another entry, .*: classifier.weight"):
        resumed("restart_override=true", "optimizers.hidden.match='*'")
    with pytest.raises(ConfigError, match="holds the state of Muon as hidden, StableAdamW as rest"):
        resumed("restart_override=true", "optimizers.hidden.optimizer.name=adam")
    swapped = changed("optimizers.rest.match=class*", f"restart_override={kind is Model}")
    swapped["optimizers"] = dict(reversed(swapped["optimizers"].items()))
    with pytest.raises(ConfigError, match="in the order rest, hidden, but the checkpoint has hidden, rest"):
        fit(kind(swapped), max_epochs=3, ckpt_path=tmp_path / "c.ckpt")


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer, lr=0.01, initial_denom_lr=1)
        elif epoch > 1:
            self.make_trainable(module.backbone)


def test_unfrozen_parameters_join_their_own_entries_also_after_resume(tmp_path):
    whole, resumed = (Model(changed(OURS, RELEASE, "optimizers.hidden.scheduler=null")) for _ in range(2))
    trainer = fit(whole, max_epochs=3, callbacks=[Unfreeze(), SaveAfterEpoch(tmp_path / "c.ckpt", epoch=1)])
    state = trainer.optimizers[0].state
    assert "momentum_buffer" in state[whole.backbone.weight] and "exp_avg" in state[whole.backbone.bias]
    fit(resumed, max_epochs=3, callbacks=[Unfreeze()], ckpt_path=tmp_path / "c.ckpt")
    assert_same_weights(resumed, whole)


def test_a_rate_that_is_set_after_loading_reaches_its_entry():
    model = Model(CONFIG)
    (optimizer,) = fit(model, max_epochs=1).optimizers
    optimizer.load_state_dict(optimizer.state_dict())
    before = parameters_to_vector(model.parameters())
    for group in optimizer.param_groups:
        group["lr"] = 0.0
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert parameters_to_vector(model.parameters()).equal(before)


def test_a_copy_steps_as_the_original_does():
    original = fit(Model(changed(OURS, RELEASE)), max_steps=5).optimizers[0]
    results = []
    for optimizer in (copy.deepcopy(original), pickle.loads(pickle.dumps(original)), original):
        params = [param for group in optimizer.param_groups for param in group["params"]]
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
        results.append(params)
    torch.testing.assert_close(results[:2], [results[2]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizers.rest.match=class*", "optimizers.rest: .* takes backbone.bias. Add a last entry"),
        (
            "optimizers.hidden.match=bakbone.*",
            "optimizers.hidden: .* matches no parameter. Did you mean 'back",
        ),
        ("optimizers.hidden.ndim=null", "Muon takes only matrices, not backbone.bias. .*ndim: 2"),
        ("optimizers.hidden.ndim=two", "optimizers.hidden.ndim: expected a number of dimensions"),
        ("optimizers.hidden.lr=1", "optimizers.hidden.lr: unknown key"),
        ("optimizers.hidden={lr: 0.02}", "only its label. Write it as {match: .*, optimizer: "),
        ("optimizers.hidden={optimiser: {name: muon}}", "Did you mean 'optimizer'"),
        ("optimizers.hidden.skip_spikes=true", "hidden.skip_spikes: this key belongs at the top level"),
        ("optimizers.hidden={name: muon}", "only its label. Write it as {match: .*, optimizer: "),
        ("optimizers.hidden={optimizer: {name: muon}}", "optimizers.rest: 'hidden' takes every parameter"),
        ("optimizers.rest.optimizer={name: lbfgs}", "LBFGS in 'rest' runs the model again"),
        ("optimizers.rest.optimizer.gradient_release=true", "holds for all entries"),
        ("optimizers=[{name: adamw}]", "expected named entries"),
        ("optimizer={name: adamw}", "either optimizer or optimizers"),
    ],
)
def test_errors_before_training(override, message):
    model = Model()
    with pytest.raises(ConfigError, match=message):
        model.optimizer_config = changed(override)
        fit(model, max_steps=1)
    assert not model.rates


def test_a_sparse_embedding_is_released_by_its_own_entry():
    class Sparse(Model):
        def __init__(self, optimizer_config):
            super().__init__(optimizer_config)
            self.table = torch.nn.Embedding(3, 4, sparse=True)

        def training_step(self, batch, index):
            return super().training_step(batch + self.table(torch.tensor(index % 3)), index)

    table = "optimizers.hidden={match: 'table.*', optimizer: {name: SparseAdam}}"
    models = [Sparse(changed(OURS, table, *release)) for release in ([], [RELEASE])]
    for model in models:
        fit(model, max_epochs=1)
    assert_same_weights(*models)
    with pytest.raises(ConfigError, match=r"sparse gradient of table\.weight"):
        fit(Sparse(changed(OURS)), max_steps=1)


@pytest.mark.parametrize("release", [[], [RELEASE]])
@pytest.mark.parametrize("hidden", ["{name: muon}", "{name: lars, weight_decay: 0.1, trust_coeff: 1}"])
def test_the_sizes_of_weights_and_updates_are_logged(hidden, release):
    config = changed(OURS, f"optimizers.hidden.optimizer={hidden}", "scheduler=null", *release)
    fit(before := Model(config), max_steps=2)
    logged = fit(after := Model(config), max_steps=3, log_every_n_steps=1).callback_metrics
    old, new = (parameters_to_vector(model.parameters()).detach() for model in (before, after))
    # Muon reports nothing, so its weights are read after the step, and its update is not known.
    muons = after.backbone.weight.numel() if "muon" in hidden else 0
    measured = torch.cat([new[:muons], old[muons:]])
    assert logged["gradient_norms/weight_norm"] == pytest.approx(measured.norm().item(), rel=1e-5)
    ratio = (new - old)[muons:].norm() / old[muons:].norm()
    assert logged["gradient_norms/update_ratio"] == pytest.approx(ratio.item(), rel=1e-4)


@pytest.mark.parametrize("release", [[], [RELEASE]])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_skip_spikes_leaves_a_batch_out_of_every_entry(release, accumulate):
    class Without(Model):
        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            return loss if loss.isfinite() else None

    data = DATA.clone()
    data[12] = torch.nan
    release = ["gradient_release=true"] if release and accumulate > 1 else release
    options = {"max_epochs": 2, "accumulate_grad_batches": accumulate}
    trainer = fit(skipping := Model(changed(OURS, "skip_spikes=true", *release)), data, **options)
    fit(expected := Without(changed(OURS)), data, **options)
    assert_same_weights(skipping, expected)
    assert trainer.callback_metrics["skipped_spikes"] == 2 and trainer.optimizers[0].skipped_tensors == 0
    assert skipping.rates == expected.rates and (not release or release_of(trainer).status.active)


def test_tables_that_muon_gets_are_named_and_the_advice_works(recwarn):
    def built(**first):
        hidden = {"match": "blocks.*", "ndim": 2, "optimizer": {"name": "muon"}}
        model = Model({"optimizers": {**first, "hidden": hidden, "rest": {"optimizer": {"name": "adamw"}}}})
        block = torch.nn.ModuleDict(
            {"embed_proj": torch.nn.Linear(4, 4), "offsets": torch.nn.Embedding(2, 4)}
        )
        block.bias_table = torch.nn.Parameter(torch.zeros(3, 2))
        model.blocks = torch.nn.ModuleList([block])
        muon = model.configure_optimizers()["optimizer"].parts["hidden"]
        return [tuple(param.shape) for param in muon.param_groups[0]["params"]]

    assert len(built()) == 3
    message = str(recwarn.pop().message)
    assert "tables: blocks.0.bias_table, blocks.0.offsets.weight. " in message
    assert built(**yaml.safe_load(message.partition("'optimizers': ")[2])) == [(4, 4)]
    assert not recwarn.list
