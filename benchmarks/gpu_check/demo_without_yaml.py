"""`examples/language_model.py` for a Python without OmegaConf, with its YAML file written out."""

import math
import runpy
import sys

from torch.optim.lr_scheduler import LambdaLR

import lightning_stable_opt
from benchmarks.gpu_check.processes import ROOT
from lightning_stable_opt import GradientRelease, StableAdamW


class WrittenOut:
    """In the place of `OptimizerConfigMixin`."""

    def configure_callbacks(self):
        return GradientRelease()

    def configure_optimizers(self):
        matrices = [param for param in self.parameters() if param.ndim > 1]
        others = [param for param in self.parameters() if param.ndim <= 1]
        optimizer = StableAdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], lr=3e-3)
        steps = self.trainer.estimated_stepping_batches
        warm_up = int(0.05 * steps)

        def factor(step):
            if step < warm_up:
                return step / warm_up
            return 0.1 + 0.45 * (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up)))

        return [optimizer], [{"scheduler": LambdaLR(optimizer, factor), "interval": "step"}]


def main():
    # These three names would import OmegaConf. An empty tuple is the exception type that catches nothing.
    vars(lightning_stable_opt).update(
        OptimizerConfigMixin=WrittenOut, load_config=lambda path, overrides: None, ConfigError=()
    )
    sys.path.insert(0, str(ROOT / "examples"))
    runpy.run_path(str(ROOT / "examples" / "language_model.py"), run_name="__main__")


if __name__ == "__main__":
    main()
