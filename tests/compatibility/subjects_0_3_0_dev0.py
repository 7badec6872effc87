"""What the fixtures of version 0.3.0.dev0 were saved from. Pickles name its classes, so it cannot move."""

from lightning.pytorch import Callback
from torch import nn

from lightning_stable_opt import GradientRelease, GradNormMonitor, SkipSpikes
from tests.compatibility.subjects_0_2_0 import ACCUMULATION, ADAMW, CLIPPING, SCHEDULE, SEVERAL, Module, Run

COMPRESS = {"gradient_release": {"exact": False, "compress": True}}
TOWERS = {"optimizer": ADAMW | {"layer_decay": 0.5, "layer_stack": {"image": "left", "text": "right"}}}


def inexact(trainer, **options):
    config = SCHEDULE | {"optimizer": ADAMW, "gradient_release": {"exact": False, **options}}
    return Run(config, trainer, {"wide": True})


class Towers(Module):
    def __init__(self, optimizer_config):
        super().__init__(optimizer_config)
        self.left, self.right = (nn.Sequential(nn.LayerNorm(2), nn.LayerNorm(2)) for _ in range(2))


class HiddenReader(Callback):
    """It is declared harmless. A watched step finds otherwise, and the checkpoint must remember that."""

    def on_after_backward(self, trainer, module):
        if trainer.global_step == 0:
            module.body.weight.grad.norm()


RUNS = {
    "compressed": inexact(CLIPPING | ACCUMULATION),
    "compressed_by_finding": inexact({}, harmless_hooks=["on_after_backward"]),
    "never_compressed": Run(inexact({}, compress=False).config, CLIPPING | ACCUMULATION),
    "several_optimizers": Run(SEVERAL | COMPRESS),
    "spikes": Run({"optimizer": ADAMW, "skip_spikes": True}, {}, {"spiky": True}, 4),
}


def new_callbacks():
    """With arguments that are not the defaults."""
    return {
        "release": GradientRelease(exact=False, compress=True, strict=True, log_norms=False),
        "monitor": GradNormMonitor(per_layer=1, spike_threshold=None, prefix="norms"),
        "skipper": SkipSpikes(),
    }
