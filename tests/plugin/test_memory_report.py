"""`MemoryReport`: its figures against torch's allocator, its advice when pasted, and its effect on a run."""

import copy
import csv
import io
import json
import logging
import re
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils._python_dispatch import _get_current_dispatch_mode

from lightning_stable_opt import GradientRelease, MemoryReport, SkipSpikes
from lightning_stable_opt.cli import main
from lightning_stable_opt.plot.figure import draw
from lightning_stable_opt.plot.logs import latest_run
from lightning_stable_opt.plugin.memory import summary
from tests.plugin.harness import QUIET, Model, loader
from tests.plugin.memory_subjects import NAMES, Language, ResNet, TwoViews, allocators_peak, fit

KINDS = ("weights", "state", "gradients", "activations", "other")
OURS, CODES = "StableAdamW(self.parameters())", "StableAdamW(self.parameters(), state_dtype=torch.int8)"
WINDOW = {"accumulate_grad_batches": 3, "gradient_clip_val": 1.0}
WORDY, LONG = {"words": 4096, "length": 256, "depth": 2, "width": 64}, {"length": 128, "width": 64}
has_chunked_loss = pytest.mark.skipif(
    not hasattr(torch.nn, "LinearCrossEntropyOptions"), reason="this torch has no chunked loss"
)


def measured(model, callbacks=(), **options):
    fit(model, [report := MemoryReport(), *callbacks], **options)
    return report.result


def bytes_of(params):
    return sum(each.nbytes for each in params)


@pytest.mark.parametrize("release", [None, {}, {"exact": False}], ids=str)
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (partial(Language, **WORDY), WINDOW),
        (partial(Language, OURS, words=8192, depth=2), {}),
        (partial(Language, CODES), WINDOW | {"precision": "bf16-mixed"}),
        (ResNet, {"batch_size": 8}),
        (partial(Language, lora=True, **LONG), {}),
    ],
    ids=["logits", "table", "autocast", "resnet", "lora"],
)
def test_the_peak_is_the_allocators(make, options, release):
    def callbacks():
        return [] if release is None else [GradientRelease(**release)]

    result = measured(make(), callbacks(), **options)
    assert result.peak == pytest.approx(allocators_peak(make, callbacks(), **options), rel=0.1)
    assert result.peak == sum(getattr(result, kind) for kind in KINDS)


def test_the_parts_are_those_of_a_whole_window_with_its_state():
    result = measured(model := Language(**WORDY), **WINDOW)
    weights = bytes_of(model.parameters())
    assert result.weights == result.gradients == weights
    assert result.state == pytest.approx(2 * weights, rel=0.001)
    logits = 2 * 256 * 4096 * 4
    assert result.largest[0] == ("(no module: the loss, or the step)", pytest.approx(3 * logits, rel=0.01))
    assert dict(result.largest)["table"] == pytest.approx(4 * model.table.weight.nbytes, rel=0.05)


def test_compressed_gradients_count_as_gradients():
    result = measured(model := Language(OURS, **LONG), [GradientRelease(exact=False)], **WINDOW)
    assert 0.25 < result.gradients / bytes_of(model.parameters()) < 0.35


def pasted(advice, arguments, options):
    """The module's arguments and the run's options, once the advice's lines are in the program."""
    arguments, options = dict(arguments), dict(options)
    title, _, code = advice.partition("\n")
    if "__init__" in title or "loss" in title:
        return arguments | {"ending" if "__init__" in title else "loss": code}, options
    for line in code.splitlines():
        if line.startswith(("Trainer", "DataLoader")):
            for each in eval(f"[{line}]", NAMES):
                options |= each
        elif line.startswith(("StableAdamW", "LARS")):
            arguments["optimizer"] = line
        elif "Pass to" in title and not line.startswith("#"):
            arguments["optimizer"] = f"{arguments['optimizer'][:-1]}, {line})"
    return arguments, options


def released(**options):
    return {"callbacks": [GradientRelease(**options)]}


ADAMW = "torch.optim.AdamW(self.parameters())"
FUSED = "torch.optim.AdamW(self.parameters(), fused=True)"
SGD = "torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)"
ADVICE = {
    "callback": ("GradientRelease()", Language, {}, {}),
    "callback, tied": ("GradientRelease()", Language, {"optimizer": FUSED, "words": 16384, "depth": 2}, {}),
    "callback, deferred": ("GradientRelease()", Language, {"length": 64}, {"gradient_clip_val": 1.0}),
    "exact=False": ("exact=False", Language, {"optimizer": FUSED, "width": 256}, WINDOW),
    "exact=False, present": ("exact=False", Language, {"optimizer": OURS, "width": 256}, WINDOW | released()),
    "exact=False, in the state": (
        "exact=False",
        Language,
        {"optimizer": OURS},
        {"accumulate_grad_batches": 2},
    ),
    "8 bits": ("state_dtype", Language, {"optimizer": OURS}, released()),
    "8 bits, AdamW": ("state_dtype", Language, {}, {}),
    "8 bits, SGD": ("state_dtype", Language, {"optimizer": SGD}, {}),
    "8 bits, bfloat16": ("state_dtype", Language, {}, {"precision": "bf16-true"}),
    "fused": ("fused=True", Language, {"optimizer": ADAMW, "words": 16384, "depth": 2}, released()),
    "kahan": ("kahan_sum=False", Language, {"optimizer": OURS}, {"precision": "bf16-true"}),
    "checkpoint": ("checkpoint", Language, LONG, WINDOW),
    "checkpoint, resnet": ("checkpoint", ResNet, {}, {"batch_size": 8}),
    "checkpoint, two blocks": ("checkpoint", Language, LONG | {"depth": 2}, {"batch_size": 4}),
    "checkpoint, two views": ("checkpoint", TwoViews, {}, {"batch_size": 8}),
    "loss": pytest.param("linear_cross_entropy", Language, WORDY, WINDOW, marks=has_chunked_loss),
    "bfloat16": ("bf16-true", Language, {}, {}),
    "bfloat16, 8 bits": ("bf16-true", Language, {"optimizer": CODES}, released()),
    "bfloat16, lora": ("bf16-true", Language, {"lora": True}, {}),
    "batch": ("batch_size", ResNet, {}, {"batch_size": 8} | released()),
    "micro-batch": ("batch_size", Language, LONG, WINDOW | {"batch_size": 4}),
}


@pytest.mark.filterwarnings("ignore:Gradient release is")
@pytest.mark.parametrize(("word", "model", "arguments", "options"), ADVICE.values(), ids=ADVICE)
def test_pasted_advice_saves_what_it_said_and_is_not_given_again(word, model, arguments, options):
    advice = measured(model(**arguments), **options).advice
    said = [float(each[1]) for text in advice if (each := re.match(r"Save about ([\d.]+) MiB", text))]
    assert said == sorted(said, reverse=True)
    place = next(place for place, text in enumerate(advice) if word in text)
    new_arguments, new_options = pasted(advice[place], arguments, options)
    before = allocators_peak(partial(model, **arguments), **options)
    after = allocators_peak(partial(model, **new_arguments), **new_options)
    assert (before - after) / 2**20 == pytest.approx(said[place], rel=0.25)
    if word != "batch_size":
        assert not any(word in text for text in measured(model(**new_arguments), **new_options).advice)


def test_with_lora_it_says_that_this_package_cannot_help():
    advice = measured(Language(lora=True, **LONG)).advice
    assert advice[-1].startswith("This package cannot help")
    assert not any("GradientRelease" in text or "int8" in text for text in advice)


def test_it_does_not_promise_an_exact_saving_that_a_hook_would_prevent():
    class Reads(Language):
        def on_before_optimizer_step(self, optimizer):
            self.seen = [each.grad.sum() for each in self.parameters()]

    advice = "\n".join(measured(Reads(length=1)).advice)
    assert "GradientRelease()" not in advice


class WithProduct(Model):
    def loss(self, batch, batch_idx=0):
        return super().loss(batch) + (1 + self.first(batch[0]) / 9).cumprod(1).prod(0).sum() + torch.rand(())


@pytest.mark.filterwarnings("ignore:Gradient release is")
@pytest.mark.parametrize(
    "switches", [{}, {"compile_blocks": True}, {"reentrant": False, "tied": True}], ids=str
)
@pytest.mark.parametrize(
    "optimizer", ["stableadamw", partial(torch.optim.AdamW, foreach=True)], ids=["ours", "torch"]
)
@pytest.mark.parametrize("release", [None, {}, {"exact": False, "compress": True}], ids=str)
def test_it_changes_no_weight(release, optimizer, switches):
    def trained(*callbacks):
        model = WithProduct(optimizer, **switches)
        callbacks = [*callbacks, SkipSpikes(), *([] if release is None else [GradientRelease(**release)])]
        pl.Trainer(max_epochs=1, accumulate_grad_batches=2, callbacks=callbacks, **QUIET).fit(model, loader())
        return model.state_dict()

    torch.testing.assert_close(trained(report := MemoryReport()), trained(), rtol=0, atol=0)
    assert report.result.state > 0


def test_compiled_code_stays_compiled_and_is_said_to_hide_something(caplog):
    def run(*callbacks):
        torch.compiler.reset()
        model, calls = ResNet(depth=2), []

        def backend(graph, examples):
            compiled = torch._dynamo.lookup_backend("aot_eager")(graph, examples)
            return lambda *inputs: (calls.append(graph), compiled(*inputs))[1]

        model.blocks[0].compile(backend=backend)
        fit(model, callbacks, steps=4)
        return len(calls)

    with caplog.at_level(logging.INFO):
        assert run(MemoryReport()) == run() == 4
    assert "Compiled code hides" in caplog.text


def test_afterwards_nothing_is_recorded_and_the_table_stands_once(caplog):
    class Notes(Language):
        def training_step(self, batch):
            modes.append(_get_current_dispatch_mode() is not None)
            return super().training_step(batch)

    modes = []
    with caplog.at_level(logging.INFO):
        measured(Notes(depth=2), steps=4)
    assert modes == [True, True, False, False]
    (table,) = (each.message for each in caplog.records if each.message.startswith("Memory of step 1:"))
    assert all(kind in table for kind in KINDS) and len(table.splitlines()) < 35


def test_a_short_last_window_is_passed_over():
    model, report = Language(depth=2), MemoryReport()
    trainer = pl.Trainer(max_epochs=2, accumulate_grad_batches=2, callbacks=[report], **QUIET)
    trainer.fit(model, torch.utils.data.DataLoader(model.example(6), 2))
    assert report.result.gradients >= bytes_of(model.parameters())
    assert "Memory of step 2:" in report._text


def test_a_run_of_one_step_is_reported_with_its_state():
    result = measured(model := Language(depth=2), steps=1)
    assert result.state == pytest.approx(2 * bytes_of(model.parameters()), rel=0.001)


def test_under_manual_optimization_it_waits_for_every_optimizer():
    class Alternates(Language):
        def configure_optimizers(self):
            self.automatic_optimization = False
            return [torch.optim.AdamW(each.parameters()) for each in (self.table, self.blocks)]

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(super().training_step(batch))
            self.optimizers()[batch_idx % 3 == 2].step()

    model = Alternates(depth=2)
    model.automatic_optimization = False
    assert measured(model, steps=7).state == pytest.approx(2 * bytes_of(model.parameters()), rel=0.001)


def test_a_second_forward_of_a_manual_step_holds_activations():
    class Twice(ResNet):
        def training_step(self, batch):
            for rows in batch[:1], batch:
                self.manual_backward(super().training_step(rows))
                self.optimizers().step()

    model = Twice()
    model.automatic_optimization = False
    result = measured(model, batch_size=8)
    assert result.activations > 0.8 * result.peak


@pytest.mark.filterwarnings("ignore:.*returned `None`")
@pytest.mark.parametrize("optimizer", ["None", "torch.optim.LBFGS(self.parameters(), max_iter=2)"])
def test_an_unusual_optimizer_is_reported_too(optimizer):
    result = measured(model := ResNet(optimizer, depth=2))
    assert result.peak > result.weights >= bytes_of(model.parameters())


class RunsOut(Language):
    when = 0

    def training_step(self, batch):
        loss = super().training_step(batch)
        if self.global_step == self.when:
            torch.empty(2**60, dtype=torch.uint8)
        return loss


@pytest.mark.parametrize("when", [0, 1, 3])
def test_a_lack_of_memory_carries_the_report(when):
    model = RunsOut()
    model.when = when
    with pytest.raises(RuntimeError, match="can't allocate memory") as caught:
        fit(model, [GradientRelease(), report := MemoryReport()], steps=4)
    assert "state_dtype=torch.int8" in str(caught.value) and "Add the callback" not in str(caught.value)
    assert report.result.state == pytest.approx(2 * bytes_of(model.parameters()), rel=0.02)
    assert _get_current_dispatch_mode() is None


def test_state_that_was_half_made_is_counted_whole():
    class HalfDone(torch.optim.AdamW):
        def step(self, closure):
            closure()
            for param in self.param_groups[0]["params"][5:]:
                param.grad = None
            torch.optim.AdamW.step.__wrapped__(self)  # without the hooks that would count it as a step
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model = Language()
    model.configure_optimizers = lambda: HalfDone(model.parameters())
    with pytest.raises(torch.OutOfMemoryError, match="ran out in training"):
        fit(model, [report := MemoryReport()])
    assert report.result.state == pytest.approx(2 * bytes_of(model.parameters()), rel=0.001)


def test_a_callbacks_copy_of_the_weights_counts():
    class Averages(pl.Callback):
        def setup(self, trainer, pl_module, stage):
            self.module, self.average = pl_module, torch.optim.swa_utils.AveragedModel(pl_module.blocks)

    result = measured(model := Language(depth=2), [Averages()])
    assert result.weights == bytes_of(model.parameters())
    assert dict(result.largest)["Averages"] == pytest.approx(bytes_of(model.blocks.parameters()), abs=8)


def test_advice_does_not_drop_the_users_groups():
    groups = "torch.optim.AdamW([{'params': self.blocks.parameters()}, {'params': self.table.weight}])"
    assert "self.parameters()" not in (advice := "".join(measured(Language(groups)).advice))
    assert "StableAdamW(your_groups" in advice


def test_in_the_first_step_the_gradients_to_come_are_advised_on():
    with pytest.raises(RuntimeError, match=r"GradientRelease\(exact=False\)"):
        fit(RunsOut(width=256), [MemoryReport()], **WINDOW)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory."), MemoryError()], ids=repr)
def test_release_alone_points_to_the_report(error):
    class Fails(Language):
        def training_step(self, batch):
            raise copy.copy(error)

    with pytest.raises(type(error), match=r"(?s)Gradient release.*MemoryReport\(\)"):
        fit(Fails(depth=2), [GradientRelease()])


def test_another_error_is_left_alone():
    with pytest.raises(ZeroDivisionError, match=r"^division by zero$"):
        fit(Language(depth=2, loss="1 / 0"), [GradientRelease(), MemoryReport()])


def test_on_cuda_it_gives_the_allocators_and_the_drivers_share(monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 900 * 2**20)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (500 * 2**20, 2000 * 2**20))
    text = summary.beyond_tensors(torch.device("cuda"), 700 * 2**20)
    assert re.findall(r"(\d+).0 MiB", text) == ["200", "600", "500"]


@pytest.mark.parametrize("with_norms", [False, True])
def test_the_figures_reach_the_logger_and_the_plot(with_norms, tmp_path):
    logger = CSVLogger(tmp_path)
    result = measured(Language(depth=2), [GradientRelease()] * with_norms, logger=logger, log_every_n_steps=1)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        (row,) = (each for each in csv.DictReader(file) if each["memory/peak"])
    assert [float(row[f"memory/{name}"]) for name in ("peak", *KINDS)] == list(result[:6])
    run = latest_run(tmp_path)
    assert max(map(sum, zip(*run.memory.values(), strict=True))) == result.peak
    (axis,) = (each for each in draw(run, 2.3).axes if each.get_ylabel() == "Memory (MiB)")
    assert axis.dataLim.y1 == pytest.approx(result.peak / 2**20)
    assert {each.get_text() for each in axis.get_legend().get_texts()} > set(KINDS)
    assert main(["plot", str(tmp_path), "--output", str(tmp_path / "run.png")]) == 0
    (run.folder / "memory.json").write_text(json.dumps({"weights": [1], "state": []}))
    assert main(["plot", str(tmp_path)]) == 1


def test_it_pickles_as_plain_values():
    fit(Language(depth=2), [report := MemoryReport()])
    torch.save(report, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).result == report.result
