"""What the tests of spikes run on each of two ranks."""

import math
import sys
from dataclasses import asdict
from functools import partial

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from lightning_stable_opt import GradientRelease, GradNormMonitor, SkipSpikes
from tests.distributed.sharded_jobs import whole_weights
from tests.plugin.spiky import Spiky, train
from tests.plugin.test_skip_buffers import LARGE, Centre

# With two micro-batches: a step's first, a step's last, and a whole step.
BAD = {12: 10, 15: math.nan, 18: 10, 19: 10}
FAULTS = {13: ("blocks.1.0", 1000), 15: ("blocks.2.0", math.nan)}
SGD = partial(torch.optim.SGD, momentum=0.9)
CASES = {
    "ddp": None,
    "ddp, unused parameters": None,
    "ddp, released": {},
    "ddp, one pass": {"exact": False},
    "fsdp": None,
    "fsdp, released": {},
    "fsdp, one pass": {"exact": False},
}


class Sharded(Spiky):
    def configure_model(self):
        # These stay gathered from their forward to their backward.
        for layer in self.children():
            fully_shard(layer, mesh=self.device_mesh["data_parallel"], reshard_after_forward=False)


class Counted(Spiky):
    """A summed loss. The second rank has no items in batch 12, and 30 times as many in batch 15."""

    def training_step(self, batch, batch_idx):
        count = {12: 0, 15: 300}.get(batch_idx, 10) if self.global_rank else 10
        return {"loss": self.loss(batch_idx) * count, "count": torch.tensor(count)}


class SpreadingFaults(Callback):
    """On the second rank, the gradient that enters a layer goes wrong. FSDP2 runs no parameter's hooks."""

    def on_train_start(self, trainer, module):
        def spoil(step, factor, layer, inputs, output):
            if (trainer.global_step, trainer.global_rank) == (step, 1):
                output.register_hook(lambda grad: grad * factor)

        for step, (layer, factor) in FAULTS.items():
            module.get_submodule(layer).register_forward_hook(partial(spoil, step, factor))


def run(case, callbacks, batches, options, **model_options):
    if case.startswith("fsdp"):
        model, strategy = Sharded(rank=1, **model_options), ModelParallelStrategy(2, 1)
    else:
        model, strategy = Spiky(rank=1, **model_options), DDPStrategy(find_unused_parameters="unused" in case)
    if CASES[case] is not None:
        callbacks = [*callbacks, GradientRelease(**CASES[case], strict=True)]
    trainer, said = train(model, callbacks, batches, devices=2, strategy=strategy, **options)
    return whole_weights(model), trainer, said


def two_ranks():
    results, accumulating = {}, {"accumulate_grad_batches": 2}
    for case in CASES:
        weights, trainer, _ = run(case, [SkipSpikes()], 24, accumulating, targets=BAD)
        steps = {int(state["step"]) for state in trainer.optimizers[0].state.values()}
        results["skip", case] = weights, steps, trainer.callback_metrics["skipped_spikes"]
    for case in ("ddp", "ddp, released", "fsdp, released"):
        monitor, options = GradNormMonitor(), accumulating | {"logger": CSVLogger(case, version=0)}
        options["log_every_n_steps"] = 17
        weights, trainer, said = run(case, [monitor, SpreadingFaults()], 34, options, targets={22: 10})
        logged = trainer.callback_metrics["gradient_norms/weight_norm"]
        results["watch", case] = list(map(asdict, monitor.spikes)), said, logged, weights
    results["norm"] = (
        run("ddp", [SkipSpikes()], 13, {}, faults={12: ("head", 1000)})[0],
        run("ddp", [], 12, {})[0],
    )
    for case in ("ddp, released", "fsdp, released"):
        weights, trainer, said = run(case, [SkipSpikes(), SpreadingFaults()], 14, {}, optimizer=SGD)
        before = run(case, [], 13, {}, optimizer=SGD)[0]
        unmoved = [name for name in weights if weights[name].equal(before[name])]
        results["tensors", case] = weights, unmoved, said, trainer.callback_metrics["skipped_spikes"]
    for case in ("ddp", "ddp, released", "fsdp"):
        centre = partial(Centre, how="in place", rows=LARGE)
        trainer = run(case, [SkipSpikes()], 4, {}, targets={1: math.nan}, norm=centre)[1]
        results["buffer", case] = (
            trainer.lightning_module.blocks[3].centre[0],
            trainer.callback_metrics["skipped_spikes"],
        )
    callbacks = [monitor := GradNormMonitor(), SkipSpikes(), GradientRelease(strict=True)]
    trainer, _ = train(model := Counted({18: 10}, rank=1), callbacks, 20, devices=2, strategy=DDPStrategy())
    spikes = [(spike.batch_idx, spike.rank) for spike in monitor.spikes]
    results["counts"] = spikes, trainer.callback_metrics["skipped_spikes"], whole_weights(model)
    return results


if __name__ == "__main__":
    torch.save(globals()[sys.argv[1]](), f"rank_{dist.get_rank()}.pt")
    dist.destroy_process_group()
