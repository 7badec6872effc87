"""The store, and limits on norms, on two real ranks. The file runs itself as their script."""

import torch
import torch.distributed as dist

from lightning_stable_opt.kernels.spec import ABS, SQUARES
from lightning_stable_opt.optim import adapter
from lightning_stable_opt.optim.compressed import GradientStore
from lightning_stable_opt.optim.update import Policy
from tests.distributed.launch import run_ranks
from tests.support import OPTIMIZERS, TORCH_OPTIMIZERS, parameters


def test_shards_are_stored_locally_and_reported_whole(tmp_path):
    codes, output = run_ranks("tests.optim.test_compressed_sharded", "", 2, tmp_path)
    assert codes == [0, 0], output


def on_each_rank():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    # Uneven shards, an empty one, a small tensor, columns, and replicas.
    shapes = [(101, 50), (1, 5000), (7,), (64, 101), (5000,)]
    placements = [Shard(0), Shard(0), Shard(0), Shard(1), Replicate()]

    def spread(tensors):
        return [distribute_tensor(t.detach(), mesh, [p]) for t, p in zip(tensors, placements, strict=True)]

    params, store = list(map(torch.nn.Parameter, spread(parameters(shapes)))), GradientStore()
    steps = [parameters(shapes, seed=seed) for seed in (1, 2)]
    for grads in steps:
        store.add(params, spread(grads), list(range(5)))
    assert store.nbytes < 1.04 * sum(param.to_local().numel() for param in params)
    store.report(params)  # which must not add the other rank's sums to those that it keeps
    found = zip(params, store.decode(params), store.report(params).stats, *steps, strict=True)
    for param, grad, row, first, second in found:
        param.grad, true = grad, (first.double() + second).detach()
        assert grad.placements == param.placements
        assert (grad.full_tensor() - true).norm() < 0.015 * true.norm()
        expected = torch.stack([true.abs().sum(), true.square().sum()])
        torch.testing.assert_close(row[[ABS, SQUARES]], expected, rtol=4e-3, atol=0)
    check_norm_limits(params, spread(steps[0]), [float(grad.detach().norm()) for grad in steps[0]])


def check_norm_limits(params, grads, norms):
    """A limit is on the whole tensor's norm: these are just below it or just above, in turn."""
    for build in (OPTIMIZERS["stableadamw"], TORCH_OPTIMIZERS["SGD"]):
        policy, before = Policy(skips_nonfinite=True), [param.full_tensor().clone() for param in params]
        policy.norm_limits = {id(p): norms[at] * (0.99, 1.01)[at % 2] for at, p in enumerate(params)}
        optimizer = build(params)
        adapter.adapt(optimizer, in_trainer=True).begin_update(policy).step(params, grads)
        kept = [param.full_tensor().equal(old) for param, old in zip(params, before, strict=True)]
        assert kept == [True, False, True, False, True]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    on_each_rank()
    dist.barrier()
    dist.destroy_process_group()
