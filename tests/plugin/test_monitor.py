"""What real loggers wrote, read back and compared with float64 arithmetic on the gradients."""

import csv
import math
import re
import warnings
from pathlib import Path

import lightning.pytorch as pl
import optimi
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar import layout_pb2
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_stable_opt import GradNormMonitor, SkipSpikes
from lightning_stable_opt.plugin import compat
from lightning_stable_opt.plugin.timeline import Timeline
from tests.plugin.harness import L1, L2, QUIET, Model, fit, loader
from tests.support import run_python


class Truth(pl.Callback):
    """Each step's gradients in float64, unscaled and before clipping. Not for a released run."""

    def __init__(self):
        self.steps, self.weights = [], []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        named = [(name, param) for name, param in module.named_parameters() if param.grad is not None]
        self.steps.append({name: param.grad.double() for name, param in named})
        self.weights.append({name: param.detach().double() for name, param in named})

    def norm(self, step, order, start=""):
        grads = [grad.flatten() for name, grad in self.steps[step].items() if name.startswith(start)]
        return torch.cat(grads).norm(order).item()


def read_csv(logger):
    series = {}
    with (Path(logger.log_dir) / "metrics.csv").open() as file:
        for row in csv.DictReader(file):
            for key, value in row.items():
                if value and key != "step":
                    series.setdefault(key, {})[int(row["step"])] = float(value)
    return series


def read_tensorboard(logger):
    events = EventAccumulator(logger.log_dir).Reload()
    return {tag: {each.step: each.value for each in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def logged(model, folder, release=None, monitor=None, **options):
    logger = CSVLogger(folder)
    callbacks = [GradNormMonitor(**monitor or {})]
    fit(model, release, callbacks, **{"logger": logger, "log_every_n_steps": 1} | options)
    return read_csv(logger)


def truth_of(model, **options):
    fit(model, callbacks=[truth := Truth()], **options)
    return truth


SETTINGS = {
    "plain": {},
    "accumulation": {"accumulate_grad_batches": 2},
    "clip by norm": {"gradient_clip_val": 0.1},
    "clip by value": {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
}


@pytest.mark.parametrize("release", [None, {"two_pass": True}], ids=["ordinary", "released"])
@pytest.mark.parametrize("optimizer", ["stableadamw", "lars", torch.optim.AdamW])
@pytest.mark.parametrize("setting", SETTINGS)
def test_true_norms_land_on_the_users_own_steps_in_every_logger(setting, optimizer, release, tmp_path):
    truth = truth_of(Model(optimizer), **SETTINGS[setting])
    loggers = [CSVLogger(tmp_path / "csv"), TensorBoardLogger(tmp_path / "tb")]
    callbacks = [GradNormMonitor()] if release is None else []
    fit(Model(optimizer), release, callbacks, logger=loggers, log_every_n_steps=3, **SETTINGS[setting])
    for series in (read_csv(loggers[0]), read_tensorboard(loggers[1])):
        steps = list(series["loss"])
        assert len(steps) >= 2
        for key, order in ((L1, 1), (L2, 2)):
            assert series[key] == pytest.approx({step: truth.norm(step, order) for step in steps}, rel=1e-5)
        maxima = {step: max(truth.norm(step - back, 2) for back in range(3)) for step in steps}
        if rest := range(steps[-1] + 1, len(truth.steps)):
            maxima[rest[-1]] = max(truth.norm(step, 2) for step in rest)
        assert series[f"{L2}_max"] == pytest.approx(maxima, rel=1e-5)


@pytest.mark.parametrize("optimizer", ["stableadamw", lambda params: torch.optim.AdamW(params, fused=True)])
def test_norms_are_unscaled_exactly_once(optimizer, tmp_path):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))
    series = logged(Model(optimizer), tmp_path, {"two_pass": True}, plugins=plugin, max_steps=1)
    assert series[L2][0] == pytest.approx(truth_of(Model(), max_steps=1).norm(0, 2), rel=0.02)


def test_an_optimizer_that_scribbles_on_gradients_and_sparse_gradients(tmp_path):
    def scribbler(params):
        return optimi.StableAdamW(params, lr=0.01, triton=False)

    series = logged(Model(scribbler), tmp_path, precision="bf16-true")
    assert series[L2][5] == pytest.approx(
        truth_of(Model(scribbler), precision="bf16-true").norm(5, 2), rel=1e-5
    )

    model = Model(lambda params: torch.optim.SGD(params, lr=0.1))
    model.table = torch.nn.Embedding(9, 2, sparse=True)
    model.loss = lambda *_: model.table(torch.tensor([1, 1, 4])).sum()
    assert logged(model, tmp_path)[L2][0] == pytest.approx(math.sqrt(2 * 4 + 2))


def true_rms(truth):
    """For each step, each tensor's update RMS by the paper's formula."""
    moments, result = {}, []
    for step, grads in enumerate(truth.steps, start=1):
        moments = {name: 0.99 * moments.get(name, 0) + 0.01 * grad**2 for name, grad in grads.items()}
        floors = {name: (moment / (1 - 0.99**step)).clamp_min(1e-12) for name, moment in moments.items()}
        result.append({name: (grad**2 / floors[name]).mean().sqrt().item() for name, grad in grads.items()})
    return result


@pytest.mark.parametrize("per_layer", [True, 1])
def test_stableadamws_dashboard(per_layer, tmp_path):
    truth = truth_of(Model())
    rms = true_rms(truth)
    series = logged(Model(), tmp_path, {}, {"per_layer": per_layer, "prefix": "g"}, log_every_n_steps=4)
    window = [value for step in range(4, 8) for value in rms[step].values()]
    assert series["g/rms_max"][7] == pytest.approx(max(window), rel=1e-5)
    assert series["g/clipped_share"][7] == pytest.approx(sum(value > 1 for value in window) / len(window))
    assert series["g/skipped_tensors"][7] == 0 and "g/trust_ratio_max" not in series
    blocks = ["blocks.0.0", "blocks.0.1", "blocks.1.0", "blocks.1.1"] if per_layer is True else ["blocks"]
    layers = {"first", *blocks, "branch", "head"}
    assert {key.split("/")[2] for key in series if key.startswith("g/layers")} == layers
    for layer in layers:
        assert list(series[f"g/layers/{layer}/rms"]) == list(series["loss"])
        assert series[f"g/layers/{layer}/l1_norm"][7] == pytest.approx(truth.norm(7, 1, layer), rel=1e-5)
        assert series[f"g/layers/{layer}/l2_norm"][7] == pytest.approx(truth.norm(7, 2, layer), rel=1e-5)
        peak = max(truth.norm(step, 2, layer) for step in range(4, 8))
        assert series[f"g/layers/{layer}/l2_norm_max"][7] == pytest.approx(peak, rel=1e-5)
        closing = max(truth.norm(step, 2, layer) for step in (12, 13))
        assert series[f"g/layers/{layer}/l2_norm_max"][13] == pytest.approx(closing, rel=1e-5)
        largest = max(value for name, value in rms[7].items() if name.startswith(layer))
        assert series[f"g/layers/{layer}/rms"][7] == pytest.approx(largest, rel=1e-5)


@pytest.mark.parametrize("release", [None, {}, {"exact": False}], ids=str)
@pytest.mark.parametrize("optimizer", ["stableadamw", "lars", torch.optim.AdamW])
def test_the_weights_and_their_update_in_total_and_by_layer(optimizer, release, tmp_path):
    weights = {}

    class Copying(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            weights[trainer.global_step] = {
                name: p.detach().double() for name, p in module.named_parameters()
            }

    def norm(tensors, start):
        return (
            torch.cat([each.flatten() for name, each in tensors.items() if name.startswith(start)])
            .norm()
            .item()
        )

    # Batch 4, the fifth step, does not reach `branch`.
    model, logger = Model(optimizer, unused=True), CSVLogger(tmp_path)
    fit(model, release, [GradNormMonitor(per_layer=1), Copying()], logger=logger, log_every_n_steps=5)
    series, ours = read_csv(logger), isinstance(optimizer, str)
    for step in (4, 9):
        before, after = weights[step], weights[step + 1]
        update = {name: after[name] - before[name] for name in before}
        for layer, key in (("", ""), ("blocks", "layers/blocks/"), ("branch", "layers/branch/")):
            size = norm(before if ours else after, layer)
            assert series[f"gradient_norms/{key}weight_norm"][step] == pytest.approx(size, rel=1e-5)
            ratio = series.get(f"gradient_norms/{key}update_ratio", {}).get(step)
            assert ratio == (pytest.approx(norm(update, layer) / size, rel=1e-4) if ours else None)


def test_larss_dashboard(tmp_path):
    truth = truth_of(Model("lars"))
    norms = {name: (truth.weights[5][name].norm(), grad.norm()) for name, grad in truth.steps[5].items()}
    trust = {name: (0.02 * w / (g + 0.01 * w + 1e-8)).item() for name, (w, g) in norms.items()}
    series = logged(Model("lars"), tmp_path, {}, {"per_layer": True})
    assert series["gradient_norms/trust_ratio_min"][5] == pytest.approx(min(trust.values()), rel=1e-5)
    assert series["gradient_norms/trust_ratio_max"][5] == pytest.approx(max(trust.values()), rel=1e-5)
    head = min(trust["head.weight"], trust["head.bias"])
    assert series["gradient_norms/layers/head/trust_ratio"][5] == pytest.approx(head, rel=1e-5)
    assert "gradient_norms/rms_max" not in series


@pytest.mark.parametrize(
    ("factor", "message"),
    [(1000.0, r"RMS of 'head\.bias' was 3\.\d\d at step 9\b"), (math.nan, r"step 9\b.*'head\.bias'")],
)
def test_trouble_between_rows_is_kept_and_warned_of_once(factor, message, tmp_path):
    model = Model(schedule=None, options={"lr": 1e-3})
    model.head.bias.register_hook(lambda grad: grad * factor if model.global_step in (9, 10) else grad)
    logger = CSVLogger(tmp_path)
    trainer = pl.Trainer(
        max_epochs=2,
        callbacks=[GradNormMonitor(spike_threshold=2)],
        log_every_n_steps=7,
        **QUIET | {"logger": logger},
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, loader())
    (text,) = [str(each.message) for each in caught if re.search("RMS|NaN", str(each.message))]
    assert re.search(message, text)
    series = read_csv(logger)
    assert series[f"{L2}_max"][13] > 20 * series[L2][13]
    assert series["gradient_norms/skipped_tensors"] == {6: 0, 13: 2 if math.isnan(factor) else 0}


def test_the_steps_before_a_failure_get_a_closing_row(tmp_path):
    class Failing(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 6:
                raise KeyError("data")

    model, logger = Model(), CSVLogger(tmp_path)
    model.head.bias.register_hook(lambda grad: grad * math.nan if model.global_step == 4 else grad)
    with pytest.raises(KeyError):
        fit(model, {}, [Failing()], logger=logger, log_every_n_steps=4)
    series = read_csv(logger)
    assert series["gradient_norms/spikes"] == {3: 0, 5: 1}
    assert series["gradient_norms/skipped_tensors"] == {3: 0, 5: 1} and series[f"{L2}_max"][5] == math.inf


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}], ids=str)
def test_nothing_is_read_back_between_rows(options):
    reads = {True: 0, False: 0}

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._local_scalar_dense.default:
                reads[compat.writes_row(model.trainer)] += 1
            return function(*args, **kwargs or {})

    class Counting(GradNormMonitor):
        def on_train_batch_start(self, *args):
            self.counter = Counter().__enter__()

        def on_train_batch_end(self, *args):
            super().on_train_batch_end(*args)
            self.counter.__exit__(None, None, None)

    def counted(original):
        def method(*args, **kwargs):
            # The back end is probed in the first step, and Lightning moves the model after the last.
            reads[compat.writes_row(model.trainer)] += model.global_step > 0 and model.current_epoch < 2
            return original(*args, **kwargs)

        return method

    model = Model(options={"backend": "torch"})
    with pytest.MonkeyPatch.context() as patch:
        for name in ("tolist", "cpu"):
            patch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
        fit(model, {}, [Counting(per_layer=True)], log_every_n_steps=4 if options else 7, **options)
    assert reads[False] == 0 and reads[True] > 0


@pytest.mark.parametrize("key", [L2, f"{L2}_max"])
def test_callbacks_can_monitor_the_norms_with_no_logger(key, tmp_path):
    stopper = EarlyStopping(key, stopping_threshold=1e9, check_on_train_epoch_end=True)
    saver = ModelCheckpoint(tmp_path, monitor=key, every_n_train_steps=1)
    outcome = fit(Model(), {}, [stopper, saver], enable_checkpointing=True)
    assert outcome.trainer.global_step == 7
    assert saver.best_model_score == pytest.approx(
        min(l2 for _, l2 in outcome.norms) if key == L2 else outcome.norms[0][1]
    )


def test_the_norms_can_be_left_out():
    assert L2 not in fit(Model(), {"log_norms": False}).trainer.callback_metrics


def test_odd_module_names_become_plain_and_stay_distinct(tmp_path):
    model = Model()
    model.odd = torch.nn.ModuleDict({name: torch.nn.Linear(1, 1) for name in ("a/b", "a b", 'é,"\n')})
    model.odd["compiled"] = torch.compile(torch.nn.Linear(1, 1), backend="eager")
    model.loss = lambda *_: sum(param.sum() for param in model.odd.parameters())
    series = logged(model, tmp_path, {}, {"per_layer": True}, max_steps=1)
    layers = {key.split("/")[2] for key in series if "/layers/" in key and key.endswith("l2_norm")}
    assert layers == {"odd.a_b", "odd.a_b_2", "odd.____", "odd.compiled"}


@pytest.mark.parametrize("optimizer", ["stableadamw", "lars"])
def test_every_chart_of_the_tensorboard_layout_has_data(optimizer, tmp_path):
    logger = TensorBoardLogger(tmp_path, prefix="run")
    fit(Model(optimizer), {}, [GradNormMonitor(per_layer=True)], logger=logger, log_every_n_steps=5)
    (event,) = EventAccumulator(logger.log_dir).Reload().Tensors("custom_scalars__config__")
    layout = layout_pb2.Layout.FromString(event.tensor_proto.string_val[0])
    patterns = [
        tag for category in layout.category for chart in category.chart for tag in chart.multiline.tag
    ]
    tags = read_tensorboard(logger)
    assert len(patterns) == 13 and all(any(re.match(pattern, tag) for tag in tags) for pattern in patterns)


@pytest.mark.parametrize("options", [{}, {"gradient_clip_val": 0.1}], ids=str)
def test_with_a_skipper_and_two_monitors_a_step_is_measured_once(options, monkeypatch):
    steps, measure = [], Timeline.measure
    monkeypatch.setattr(Timeline, "measure", lambda *args: steps.append(model.global_step) or measure(*args))
    model, callbacks = (
        Model(torch.optim.AdamW),
        [GradNormMonitor(), SkipSpikes(), GradNormMonitor(prefix="b")],
    )
    values = fit(model, None, callbacks, max_steps=3, **options).trainer.callback_metrics
    assert steps == [0, 1, 2]
    truth = truth_of(Model(torch.optim.AdamW), max_steps=3, **options)
    assert values[L2] == values["b/l2_norm"] == pytest.approx(truth.norm(2, 2), rel=1e-5)


@pytest.mark.parametrize("optimizer", ["stableadamw", torch.optim.AdamW])
@pytest.mark.parametrize("order", [1, -1])
def test_norms_are_from_before_a_callbacks_edit_wherever_that_stands(order, optimizer):
    class Halving(pl.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            module.head.weight.grad /= 2

    outcome = fit(Model(optimizer), None, [Halving(), GradNormMonitor()][::order], max_steps=1)
    assert outcome.norms[0][1] == pytest.approx(truth_of(Model(), max_steps=1).norm(0, 2), rel=1e-5)


def test_totals_cover_steps_that_were_read_before_their_row(monkeypatch, tmp_path):
    options = {"monitor": {"per_layer": True}, "log_every_n_steps": 7}
    expected = logged(Model(), tmp_path / "at once", {}, **options)
    monkeypatch.setattr("lightning_stable_opt.plugin.monitor.callback._MOST_WAITING", 2)
    assert logged(Model(), tmp_path / "in parts", {}, **options) == expected


def test_no_float_is_left_for_lightning_to_copy_to_the_device():
    model, kinds = Model(), {}
    model.log = lambda name, value, **_: kinds.setdefault(name, set()).add(type(value))
    fit(model, {}, [SkipSpikes()], log_every_n_steps=2, max_steps=3)
    assert kinds["skipped_spikes"] == kinds["gradient_norms/spikes"] == {torch.Tensor}


WITHOUT_NUMBA = """
import sys, torch
from lightning_stable_opt import GradientRelease, GradNormMonitor, SkipSpikes
from tests.plugin.spiky import Spiky, train

for releases in [], [GradientRelease()]:
    callbacks = [*releases, GradNormMonitor(), SkipSpikes()]
    trainer, _ = train(Spiky(optimizer=torch.optim.AdamW), callbacks, 7, gradient_clip_val=0.1)
    assert trainer.callback_metrics["gradient_norms/l2_norm"] > 0
    assert trainer.callback_metrics["gradient_norms/weight_norm"] > 0
assert "numba" not in sys.modules
"""


def test_a_deferred_run_with_torchs_optimizer_never_imports_numba():
    run_python("-c", WITHOUT_NUMBA)
