"""Freed gradients leave the process, also where glibc cannot reuse their memory."""

import platform
import subprocess
import sys

import pytest

# Every second block stays, so no two holes merge. Each step's blocks are too large for the earlier holes.
PROGRAM = """
import re, sys, torch
from pathlib import Path
from lightning_stable_opt import register_gradient_release

def resident():
    return 1024 * int(re.search(r"VmRSS:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

model, kept, sizes = torch.nn.Linear(2048, 2048), [], []

def step():
    sizes.append(resident())
    blocks = [torch.ones(2**21 + 2**16 * len(sizes)) for _ in range(8)]
    kept.extend(blocks[1::2])
    del blocks
    return model(torch.ones(2048)).sum()

optimizer = torch.optim.SGD(model.parameters(), 0.1)
if sys.argv[1] == "trainer":
    import lightning as L
    from lightning_stable_opt import GradientRelease

    class Module(L.LightningModule):
        def training_step(self, batch):
            return step()

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu", "max_epochs": 1}
    L.Trainer(callbacks=[GradientRelease(strict=True)], **options).fit(module, range(20))
else:
    with register_gradient_release(model, optimizer):
        for _ in range(20):
            step().backward()
print((sizes[-1] - sizes[3]) / sum(block.nbytes for block in kept[12:-4]))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
@pytest.mark.parametrize("loop", ["trainer", "plain"])
def test_the_process_grows_by_what_it_keeps_and_not_by_the_holes(loop):
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, loop], text=True)
    assert float(output.split()[-1]) < 1.3  # 2 with the holes
