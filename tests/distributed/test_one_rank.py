"""What one rank does, in this process: in a group of its own, or in torch's fake group of four."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from lightning_stable_opt import GradientRelease, register_gradient_release, torch_private
from lightning_stable_opt.backward import collectors, groups
from lightning_stable_opt.optim import norms, shards
from lightning_stable_opt.optim.update import Update
from tests.plugin import test_tied as tied
from tests.plugin.harness import Model, fit
from tests.support import OPTIMIZERS, assert_same

CPU = torch.device("cpu")


@pytest.fixture
def alone():
    with mock.patch.dict(os.environ):  # which Lightning writes to
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()


@pytest.fixture
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    yield dist.init_device_mesh("cpu", (4,))
    dist.destroy_process_group()


@pytest.fixture
def reduced(monkeypatch):
    """The tensor and the group of each all-reduce."""
    calls, real = [], dist.all_reduce

    def all_reduce(tensor, *args, group=None, **options):
        calls.append((tensor, group))
        return real(tensor, *args, group=group, **options)

    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    return calls


def fit_ddp(model, release, **options):
    return fit(model, release, strategy=DDPStrategy(**options), devices=1, max_epochs=1)


@pytest.mark.parametrize(("cap", "buckets"), [(None, 1), (300 / 2**20, 7)])
def test_bucket_cap_mb_sets_the_buckets_and_votes_have_a_group_of_their_own(alone, reduced, cap, buckets):
    assert fit_ddp(Model(), {}, bucket_cap_mb=cap).release.status.active
    gradients = [group for tensor, group in reduced if tensor.is_floating_point()]
    assert len(gradients) == 7 * buckets
    votes = [group for tensor, group in reduced if not tensor.is_floating_point()][-7:]
    assert set(votes) == {groups.agreement(dist.group.WORLD, CPU).group} != set(gradients)
    assert set(gradients) == {dist.group.WORLD}


@pytest.mark.parametrize("wanted", [True, False])
def test_buffers_are_broadcast_only_if_ddp_was_asked_to(alone, wanted):
    broadcast = mock.Mock(wraps=torch_private.broadcast_from_first)
    with mock.patch.object(torch_private, "broadcast_from_first", broadcast):
        assert fit_ddp(Model(), {}, broadcast_buffers=wanted).release.status.active
    assert broadcast.called == wanted


def test_gradients_get_a_second_communicator_only_where_the_users_code_runs_in_backward(alone, reduced):
    model = Model()
    model.head.weight.register_hook(lambda grad: grad)
    assert fit_ddp(model, {}).release.status.active
    (group,) = {group for tensor, group in reduced if tensor.is_floating_point()}
    assert group is not dist.group.WORLD


def test_an_optimizer_step_that_only_passes_the_call_on_is_released(alone):
    def optimizer_step(module, *args, **kwargs):
        Model.optimizer_step(module, *args, **kwargs)

    kind = type("PassingOn", (Model,), {"optimizer_step": optimizer_step})
    released = fit_ddp(kind(), {})
    assert_same(released.weights, fit_ddp(kind(), None).weights)
    assert released.release.status.active and not released.warnings and not any(released.left_at_batch_end)


def test_votes_stay_on_the_host_when_the_model_is_on_a_gpu(alone, monkeypatch):
    monkeypatch.setattr(groups, "_gloo_connects", lambda _: True)
    ranks = groups.agreement(dist.group.WORLD, torch.device("cuda"))
    assert ranks.largest([3, 1]) == [3, 1] and dist.get_backend(ranks.group) == "gloo"


def test_where_gloo_cannot_connect_votes_go_through_the_models_group(alone, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-interface")
    with pytest.warns(UserWarning, match="GLOO_SOCKET_IFNAME"):
        ranks = groups.agreement(dist.group.WORLD, CPU)
    assert ranks.group is dist.group.WORLD and ranks.largest([2]) == [2]


class Compiled(Model):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(8, 512), nn.Linear(512, 8)
        self.blocks = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))  # of 1 MiB each
        del self.branch
        self.forward = torch.compile(self.forward, backend="aot_eager")

    def forward(self, x, skip_branch=False):
        return self.head(self.blocks(self.first(x)))


def test_a_wholly_compiled_model_is_averaged_while_its_backward_runs(alone, reduced):
    outcomes, so_far = [], []
    for release in (None, {}):
        torch.compiler.reset()
        model = Compiled()
        model.first.weight.register_hook(lambda _: so_far.append(len(reduced)))
        outcomes.append(fit_ddp(model, release, bucket_cap_mb=1))
    ordinary, released = outcomes
    assert_same(released.weights, ordinary.weights)
    assert released.release.status.active and not released.warnings
    assert reduced[so_far[-1] - 1][0].is_floating_point()  # a bucket had gone before the last gradient came
    torch.compiler.reset()
    (model := Compiled()).blocks = nn.Identity()  # so that all fits in one bucket
    (warning,) = fit_ddp(model, {}).warnings
    assert "lower DDPStrategy's bucket_cap_mb" in warning


def sharded_blocks(mesh):
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)) for _ in range(3)]
    net = nn.Sequential(*blocks, nn.Linear(8, 4))
    blocks[0][1].requires_grad_(False)
    blocks[1][0].spare = nn.Parameter(torch.ones(4))  # so that this unit is never complete
    for module in (*blocks, net):
        fully_shard(module, mesh=mesh)
    return net


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_fsdp2_unit_takes_one_step_and_one_collective(mesh, reduced, monkeypatch, name):
    net, steps, step = sharded_blocks(mesh), [], Update.step
    monkeypatch.setattr(
        Update, "step", lambda self, *lists: (steps.append(len(lists[0])), step(self, *lists))
    )
    with register_gradient_release(net, OPTIMIZERS[name](net.parameters())):
        net(torch.ones(2, 8)).sum().backward()
    assert steps == [len(tensor) for tensor, _ in reduced] == [6, 6, 2, 4]


class OnGpu(torch.Tensor):
    pass


@pytest.fixture
def offload(monkeypatch):
    """Call it to have meshes claim to be on GPUs, whose collectives refuse other tensors, as NCCL's do."""
    move = torch.Tensor.to

    def to(tensor, *where, **options):
        if where == ("cuda",):
            return tensor.clone().as_subclass(OnGpu)
        return move(tensor.as_subclass(torch.Tensor) if type(tensor) is OnGpu else tensor, *where, **options)

    def all_reduce(tensor, group):
        assert type(tensor) is OnGpu, "No backend type associated with device type cpu"
        tensor.mul_(group.size())

    def start():
        monkeypatch.setattr(dist.DeviceMesh, "device_type", property(lambda _: "cuda"), raising=False)
        monkeypatch.setattr(torch.Tensor, "to", to)
        monkeypatch.setattr(dist, "all_reduce", all_reduce)

    return start


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_offloaded_shards_add_up_their_sums_on_the_meshs_device(mesh, offload, name):
    params = list(sharded_blocks(mesh).parameters())
    optimizer = OPTIMIZERS[name](params)
    for param in params:
        param.grad = torch.ones_like(param)
    offload()
    assert all(map(shards.is_offloaded, params))
    optimizer.step()
    elements = sum(param.numel() for param in params)
    assert optimizer.grad_norms["l1_norm"] == norms.measure_gradients(params).norms()[0] == elements


class Sharded(Model):
    def configure_model(self):
        for block in self.blocks:
            fully_shard(block, mesh=self.device_mesh["data_parallel"])

    def build_optimizer(self, _):
        return super().build_optimizer(self.blocks.parameters())


@pytest.mark.parametrize(("waits", "pinned"), [(False, True), (False, False), (True, True)])
def test_release_defers_where_hooks_come_before_offloaded_gradients(alone, monkeypatch, waits, pinned):
    monkeypatch.setattr(collectors, "_FSDP_WAITS_FOR_COPIES", waits)
    monkeypatch.setattr(shards, "is_offloaded", shards.is_distributed)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: pinned)
    outcome = fit(Sharded(), {}, strategy=ModelParallelStrategy(1, 1), devices=1, max_epochs=1)
    if waits or not pinned:
        assert outcome.release.status.active and not any(outcome.left_at_batch_end)
        return
    assert all(outcome.left_at_batch_end) and "pin_memory=False" in outcome.warnings[0]
    net = sharded_blocks(dist.init_device_mesh("cpu", (1,)))
    with pytest.raises(RuntimeError, match="pin_memory=False"):
        register_gradient_release(net, OPTIMIZERS["lars"](net.parameters()))


def test_a_renamed_attribute_of_fsdp2_defers_with_a_reason(monkeypatch):
    def fail(model):
        raise AttributeError("'FSDPState' object has no attribute '_fsdp_param_group'")

    monkeypatch.setattr("lightning_stable_opt.torch_private.fsdp_units", fail)
    outcome = fit(Model(), {})
    assert_same(outcome.weights, fit(Model()).weights)
    assert "FSDP2's internals" in outcome.warnings[0] and not outcome.release.status.active
    optimizer = torch.optim.SGD(outcome.model.parameters())
    with pytest.raises(RuntimeError, match=r"not possible.*FSDP2's internals.*_fsdp_param_group.*newer"):
        register_gradient_release(outcome.model, optimizer)
    assert "_stepper" not in vars(optimizer)


@pytest.mark.parametrize(("options", "mode"), [({}, "released"), ({"gradient_clip_val": 0.5}, "ordinary")])
def test_a_tied_embedding_under_ddp(alone, options, mode):
    """A released gradient is copied into its bucket. The wrapper's buckets are there all the time."""
    ours, theirs, release = tied.Tied(), tied.Tied(), GradientRelease(log_norms=False)
    most = tied.fit_counting(ours, release, strategy=DDPStrategy(), devices=1, **options)
    assert ours.sums == tied.fit(theirs, strategy=DDPStrategy(), devices=1, **options).sums
    assert ours.table.equal(theirs.table) and release.status.mode == mode
    assert release.status.peak_gradient_bytes // tied.TABLE == 1 + (mode == "released") and most <= 2
