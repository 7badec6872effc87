"""DDP and FSDP2, with and without release, against a plain float64 loop over the whole batch on the CPU.

Lightning starts the other ranks by running this module again.
"""

import argparse
import os
from functools import cache, partial

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from benchmarks import models, running
from benchmarks.gpu_check.gpu_memory import GpuMemory
from lightning_stable_opt import LARS, GradientRelease, GradNormMonitor, StableAdamW

DDP, FSDP, OFFLOADED = "DDP", "FSDP2", "FSDP2 with CPU offload"
STEPS, ROWS = 4, 8  # rows of a batch on each rank
# As a share of the distance that a tensor has moved, or of a norm. float32's rounding stays far below it.
TOLERANCE = 1e-3
# A large eps, since Adam otherwise magnifies the rounding of a gradient that is nearly 0.
OPTIMIZERS = {
    "StableAdamW": partial(StableAdamW, lr=1e-3, eps=1e-4),
    "LARS": partial(LARS, lr=0.5, momentum=0.9, weight_decay=0.01, trust_coeff=0.02),
    "torch's AdamW": lambda params, backend: torch.optim.AdamW(params, lr=1e-3, eps=1e-4),
}


def network(width):
    """An odd width makes uneven shards and padded buckets."""
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(4)))


def whole_batch(step, args):
    """Inputs and targets, by rank. They grow, so that StableAdamW clips by a sum over all shards."""
    generator = torch.Generator().manual_seed(step)
    return (1 + step) * torch.randn(2, args.ranks, ROWS, args.width, generator=generator)


def loss_of(net, inputs, targets):
    return (net(inputs) - targets).square().sum(-1).mean()


def plain_loop(optimizer_name, args):
    """The weights at the start and at the end, and each step's gradient norm."""
    net, norms = network(args.width).double(), []
    start = [param.detach().clone() for param in net.parameters()]
    optimizer = OPTIMIZERS[optimizer_name](net.parameters(), backend="torch")
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(net, *whole_batch(step, args).double()).backward()
        norms.append(torch.stack([param.grad.norm() for param in net.parameters()]).norm())
        optimizer.step()
    return start, [param.detach() for param in net.parameters()], torch.stack(norms)


class Model(L.LightningModule):
    def __init__(self, layout, optimizer_name, args):
        super().__init__()
        self.layout, self.optimizer_name, self.args = layout, optimizer_name, args
        self.net, self.norms = network(args.width), []

    def configure_model(self):
        if self.layout != DDP:
            offloads = self.layout == OFFLOADED
            policy = CPUOffloadPolicy(pin_memory=self.args.device == "cuda") if offloads else OffloadPolicy()
            for module in [*self.net, self.net]:
                fully_shard(module, mesh=self.device_mesh["data_parallel"], offload_policy=policy)

    def to(self, *arguments, **options):
        """Lightning moves the whole model to the GPU, and FSDP2 refuses offloaded shards that are there."""
        if self.layout != OFFLOADED:
            return super().to(*arguments, **options)
        net, self.net = self.net, None
        super().to(*arguments, **options)
        self.net = net
        return self

    def training_step(self, batch, batch_idx):
        return loss_of(self.net, *whole_batch(batch_idx, self.args)[:, self.global_rank].to(self.device))

    def on_train_batch_end(self, *_):
        self.norms.append(self.trainer.callback_metrics["gradient_norms/l2_norm"].clone())

    def configure_optimizers(self):
        params = list(self.parameters())
        return OPTIMIZERS[self.optimizer_name](params, backend=running.fused_backend(params[0].device))


def train(layout, optimizer_name, callbacks, args):
    """This rank's share of the weights, and the logged norms."""
    model = Model(layout, optimizer_name, args)
    one_matrix = 4 * args.width**2 / 2**20  # so that there are several buckets
    strategy = (
        DDPStrategy(bucket_cap_mb=one_matrix) if layout == DDP else ModelParallelStrategy(args.ranks, 1)
    )
    options = {"strategy": strategy, "devices": args.ranks, "log_every_n_steps": 1}
    models.fit(model, STEPS, callbacks, args.device, **options)
    weights = [param.detach() if layout == DDP else param.detach().to_local() for param in model.parameters()]
    return [weight.cpu().double() for weight in weights], torch.stack(model.norms).cpu().double()


def errors(layout, weights, norms, reference):
    """The worst of this rank's weights, and of its norms."""
    starts, ends, true_norms = reference

    def own(tensor):
        shards = [*tensor.chunk(dist.get_world_size()), *[tensor[:0]] * dist.get_world_size()]
        return tensor if layout == DDP else shards[dist.get_rank()]

    each = [
        (w - own(end)).norm() / (end - start).norm()
        for w, start, end in zip(weights, starts, ends, strict=True)
    ]
    return torch.stack([torch.stack(each).max(), (norms / true_norms - 1).abs().max()])


def compare(layout, optimizer_name, reference, args):
    """Print a row, and raise if it is not as it should be."""
    ordinary = train(layout, optimizer_name, [GradNormMonitor(), ordinary_memory := GpuMemory()], args)
    released = train(layout, optimizer_name, [release := GradientRelease(), memory := GpuMemory()], args)
    own = torch.maximum(*(errors(layout, *run, reference(optimizer_name)) for run in (ordinary, released)))
    differs = not all(map(torch.equal, ordinary[0], released[0]))
    everyones = [None] * args.ranks
    dist.all_gather_object(everyones, [*own.tolist(), differs])
    weights, norms, differs = torch.tensor(everyones).amax(0).tolist()
    status = release.status
    if dist.get_rank() == 0:
        cells = [layout, optimizer_name, status.backend, "on" if status.active else f"off: {status.reason}"]
        cells += [
            f"{weights:.0e}",
            f"{norms:.0e}",
            "no" if differs else "yes",
            *memory.beside(ordinary_memory),
        ]
        print(f"| {' | '.join(cells)} |")
    if not (weights < TOLERANCE and norms < TOLERANCE):
        raise AssertionError(f"the errors should be below {TOLERANCE}")
    if differs and args.ranks <= 2:  # with more ranks, the order of the additions may differ
        raise AssertionError("release should give the bits of the ordinary run")
    if not status.active and layout != OFFLOADED:  # some versions of torch announce such a gradient early
        raise AssertionError("release should be on")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--width", type=int, default=1101)
    args = parser.parse_args()
    torch.set_num_threads(1)  # the ranks share the host
    reference = cache(partial(plain_loop, args=args))
    if "LOCAL_RANK" not in os.environ:
        columns = ["Strategy", "Optimizer", "Back end", "Release", "Error of weights", "Error of norms"]
        columns += ["Same bits as without release", *GpuMemory.COLUMNS]
        print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    with running.Attempts() as attempts:
        for layout in DDP, FSDP, OFFLOADED:
            for name in OPTIMIZERS:
                attempts.run(f"{layout}, {name}", partial(compare, layout, name, reference, args))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
