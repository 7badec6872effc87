"""What only a device can show. `test_stand_in.py` runs this file with `--stand-in`."""

import itertools
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_stable_opt import GradientRelease, GradNormMonitor, MemoryReport, SkipSpikes
from lightning_stable_opt.kernels.spec import SKIPPED
from lightning_stable_opt.optim.update import Stepper, stepper_of
from tests import checkpoint_memory
from tests.plugin.harness import QUIET
from tests.plugin.test_exactness import BY_NORM, BY_VALUE, scaled
from tests.plugin.test_tied import TABLE, Tied, two_lookups
from tests.stand_in import device
from tests.support import OPTIMIZERS, assert_same

STEPS, LOG_EVERY = 12, 6
UNLOGGED = (3, 4, 7, 8, 9, 10)  # the first steps create state, and steps 5 and 11 are logged
CHOICES = OPTIMIZERS | {
    "stableadamw, 8 bits": partial(OPTIMIZERS["stableadamw"], state_dtype=torch.int8),
    "AdamW": partial(torch.optim.AdamW, lr=0.02),
    "SGD": partial(torch.optim.SGD, lr=0.02, momentum=0.9),
}
THREE = {"accumulate_grad_batches": 3}
inexact = partial(GradientRelease, exact=False)


class Net(pl.LightningModule):
    """It neither logs nor takes data from the host, so it never waits by itself."""

    def __init__(self, optimizer, depth=2, temperature=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(depth)))
        self.temperature = nn.Parameter(torch.tensor(2.0)) if temperature else 2.0
        self.register_buffer("rows", torch.randn(8, 64))
        self.optimizer = CHOICES[optimizer]

    def training_step(self, batch):
        return (self.layers(self.rows) * self.temperature - self.rows).float().square().sum() / 64

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


def fit(model, callbacks, on_device=True, **options):
    options = QUIET | {"max_steps": STEPS, "callbacks": callbacks, "log_every_n_steps": LOG_EVERY} | options
    trainer = pl.Trainer(**device.placed(options) if on_device else options)
    trainer.fit(model, range(STEPS * trainer.accumulate_grad_batches))
    return model.state_dict()


def waits_by_step(model, callbacks, folder, **options):
    """For each step, the call stacks at which the host waited from its start until the next one's."""
    starts = {}

    class Clock(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            starts.setdefault(trainer.global_step, len(stacks))

    with device.waits() as stacks:
        fit(model, [Clock(), *callbacks], logger=CSVLogger(folder), **options)
    return [stacks[starts[step] : starts.get(step + 1)] for step in range(STEPS)]


def assert_waits(waits, times):
    for step in UNLOGGED:
        assert len(waits[step]) == times, f"step {step} waited at:\n" + "\n".join(waits[step])


def test_the_stand_in_behaves_as_an_accelerator():
    tensor = torch.ones(2, device=device.device())
    with device.waits() as stacks:
        total = (tensor + torch.ones(())).sum()
        assert not stacks
        assert total.item() == 4 and tensor.cpu().tolist() == [1, 1] and len(stacks) == 2
    layer = nn.Linear(1, 1)
    assert layer.weight is layer.to(tensor.device).weight
    with pytest.raises(RuntimeError, match="same device"):
        tensor + torch.ones(2)
    with torch.autocast(device.NAME, torch.float16):
        assert nn.functional.linear(tensor, tensor[None]).dtype is torch.float16
    if device.form == "mps":
        with pytest.raises(TypeError, match="float64"):
            tensor.double()
        before = device.freed_too_early()
        torch.ones(2).to(tensor.device, non_blocking=True)
        assert device.freed_too_early() == before + 1


SETTINGS = {
    "no callback": (list, {}),
    "the monitor": (lambda: [GradNormMonitor(per_layer=True)], {}),
    "released": (lambda: [GradientRelease(strict=True)], {}),
    "released, clipping by value": (lambda: [GradientRelease(strict=True)], BY_VALUE),
    "released, accumulation": (lambda: [GradientRelease(strict=True)], THREE),
    "deferred": (lambda: [GradientRelease()], BY_NORM),
    "inexact, clipping": (lambda: [inexact(strict=True)], BY_NORM),
    "inexact, clipping and accumulation": (lambda: [inexact(compress=False)], BY_NORM | THREE),
    "compressed": (lambda: [inexact(strict=True)], BY_NORM | THREE),
    "compressed, clipping by value": (lambda: [inexact(compress=True)], BY_VALUE),
}


@pytest.mark.parametrize("optimizer", CHOICES)
@pytest.mark.parametrize("setting", SETTINGS)
def test_an_unlogged_step_never_waits(setting, optimizer, tmp_path):
    callbacks, options = SETTINGS[setting]
    waits = waits_by_step(Net(optimizer), callbacks(), tmp_path, **options)
    assert_waits(waits, 0)
    assert bool(waits[LOG_EVERY - 1]) == (setting != "no callback")


@pytest.mark.parametrize("optimizer", ["stableadamw", "AdamW"])
@pytest.mark.parametrize("compress", [False, True])
def test_under_16_mixed_only_the_scaler_waits(compress, optimizer, tmp_path):
    ordinary = waits_by_step(Net(optimizer), [], tmp_path, **scaled())
    released = waits_by_step(Net(optimizer), [inexact(compress=compress, strict=True)], tmp_path, **scaled())
    assert_waits(released, len(ordinary[UNLOGGED[-1]]))


@pytest.mark.parametrize("optimizer", ["stableadamw", "AdamW"])
@pytest.mark.parametrize("released", [True, False])
def test_skip_spikes_waits_for_the_loss_and_for_held_gradients_only(released, optimizer, tmp_path):
    callbacks = [SkipSpikes(), *([GradientRelease(strict=True)] if released else [])]
    assert_waits(waits_by_step(Net(optimizer), callbacks, tmp_path), 1 if released else 2)


@pytest.mark.parametrize("optimizer", ["stableadamw", "SGD"])
@pytest.mark.parametrize("options", [{}, BY_NORM | THREE], ids=["exact", "one pass"])
def test_limits_on_norms_add_no_wait(options, optimizer, tmp_path, monkeypatch):
    model, begin, numbers = Net(optimizer), Stepper.begin_update, itertools.count(1)

    def begin_with_limits(stepper, policy=None):
        if policy is not None:
            policy.skips_nonfinite = True
            limit = 1e-9 * next(numbers)  # a new one each time, as a history gives
            policy.norm_limits = {id(model.layers[0][0].bias): limit, id(model.layers[1][0].bias): 1 / limit}
        return begin(stepper, policy)

    monkeypatch.setattr(Stepper, "begin_update", begin_with_limits)
    bias, seen = model.layers[0][0].bias, []
    model.on_train_batch_end = lambda *_: seen.append(stepper_of(model.optimizers()).latest.report())
    release = inexact(compress=False) if options else GradientRelease()
    assert_waits(waits_by_step(model, [release], tmp_path, **options), 0)
    params, stats = seen[-1]
    if optimizer == "stableadamw" or options:  # which report what they leave out
        assert [param is bias for param in params] == (stats[:, SKIPPED] > 0).tolist()


@pytest.mark.parametrize("setting", ["released", "released, accumulation", "deferred", "compressed"])
def test_a_tied_embedding_has_one_gradient_without_a_wait(setting, tmp_path):
    callbacks, options = SETTINGS[setting]
    model, (release,) = Tied(two_lookups), callbacks()
    model.on_train_start = lambda: None  # it would copy each gradient to the host
    assert_waits(waits_by_step(model, [release], tmp_path, **options), 0)
    assert release.status.peak_gradient_bytes // TABLE == (2 if "accumulation" in setting else 1)


@pytest.mark.parametrize("optimizer", ["stableadamw", "AdamW"])
def test_a_tensor_is_left_out_and_a_large_buffer_watched_with_no_other_wait(optimizer, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_stable_opt.plugin.monitor.history._RECENT", 4)
    model, step = Net(optimizer), UNLOGGED[-2]
    model.table = nn.Buffer(torch.ones(2**17))

    def spoil(module, inputs, output):
        output.register_hook(lambda grad: grad * (1e4 if model.global_step == step else 1))

    model.layers[0].register_forward_hook(spoil)
    with pytest.warns(UserWarning, match=f"left out 'layers.0.0.* at step {step}"):
        assert_waits(waits_by_step(model, [SkipSpikes(), GradientRelease(strict=True)], tmp_path), 1)


@pytest.mark.parametrize("gives_count", [True, False])
@pytest.mark.parametrize("skips", [True, False])
def test_counts_and_means_cost_no_wait(gives_count, skips, tmp_path):
    class Counting(Net):
        def on_after_batch_transfer(self, batch, _):
            return {"attention_mask": self.rows > 0}

        def training_step(self, batch):
            loss, count = super().training_step(batch), batch["attention_mask"].sum()
            return {"loss": loss, "mean_loss": loss / 8, "count": count if gives_count else None}

    callbacks = [GradientRelease(strict=True), *[SkipSpikes()] * skips]
    assert_waits(waits_by_step(Counting("stableadamw"), callbacks, tmp_path), int(skips))


def test_separate_parameters_do_not_seem_to_overlap():
    fit(Net("AdamW"), [release := GradientRelease()])
    assert release.status.active, release.status.reason


@pytest.mark.parametrize("optimizer", ["stableadamw", "AdamW", "SGD"])
@pytest.mark.parametrize(
    "options", [lambda: {"gradient_clip_val": 1e6}, lambda: BY_NORM, scaled], ids=["idle", "clip", "16"]
)
def test_a_0_d_parameter_is_stepped_without_exactness(optimizer, options):
    weights = fit(Net(optimizer, temperature=True), [inexact(strict=True)], **options())
    assert weights["temperature"].dtype is torch.float32 and 0 < abs(weights["temperature"] - 2) < 2


@pytest.mark.parametrize("optimizer", CHOICES)
@pytest.mark.parametrize("options", [BY_NORM, BY_NORM | THREE], ids=["clipping", "both"])
def test_without_exactness_the_device_follows_the_cpus_rule(optimizer, options):
    """The two compute their factors in different code."""
    ours, theirs = (
        fit(Net(optimizer), [inexact(compress=False)], where, **options) for where in (True, False)
    )
    start = Net(optimizer).state_dict()
    assert_same(ours.pop("rows"), theirs.pop("rows"))
    for name, weight in theirs.items():
        assert (ours[name] - weight).norm() < 0.01 * (weight - start[name]).norm()


@pytest.mark.skipif(device.form != "mps", reason="CUDA has read unpinned memory by the time a copy returns")
def test_no_host_tensor_is_freed_while_the_device_may_read_it():
    before = device.freed_too_early()
    # With a number of parameters of its own, so that no other test has left its indices on the device.
    fit(Net("stableadamw", depth=19), [inexact(compress=False, strict=True)], max_steps=3, **BY_NORM | THREE)
    assert device.freed_too_early() == before


@pytest.mark.parametrize("case", checkpoint_memory.CASES)
def test_saving_and_resuming_put_no_second_copy_on_the_device(case, tmp_path):
    """The slack is for converting one tensor. A copy of the codes alone would add 1, and of the weights 2."""
    resuming, saving = checkpoint_memory.peaks(case, tmp_path / "saved.ckpt")
    kept = checkpoint_memory.CASES[case][-1]
    assert saving == pytest.approx(kept, abs=0.02)
    assert resuming == pytest.approx(kept, abs=1.5 if case == "to 8 bits" else 0.02)


@pytest.mark.parametrize("optimizer", ["stableadamw", "AdamW"])
def test_the_memory_report_sees_the_device_alone_and_its_backward_thread(optimizer):
    class WithHostData(Net):
        def training_step(self, batch):
            self.on_host = torch.zeros(2**20)
            return super().training_step(batch)

    weights = fit(model := WithHostData(optimizer, depth=8), [report := MemoryReport()], **THREE)
    assert_same(weights, fit(Net(optimizer, depth=8), [], **THREE))
    size, result = sum(each.nbytes for each in model.parameters()), report.result
    assert (result.weights, result.state) == (size + model.rows.nbytes, 2 * size)
    assert size <= result.gradients <= 1.2 * size and result.peak < 6 * size
