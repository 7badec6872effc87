"""If one of these fails, torch has changed a private name: mend `torch_private.py`."""

import ast

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from lightning_stable_opt import torch_private
from lightning_stable_opt.optim.parameters import plain_name
from tests.support import ROOT, assert_same


def test_what_is_read_from_tensors():
    tensor = torch.ones(3)
    assert torch_private.guard_for([tensor])(torch.zeros(3)), "steps would be planned anew each time"
    assert torch_private.has_own_memory(torch.nn.Parameter(tensor))
    assert not any(map(torch_private.has_own_memory, [tensor.to("meta"), torch._efficientzerotensor(3)]))
    assert_same(torch_private.norms_of([tensor])[0], tensor.norm())
    torch_private.copy_each([tensor], [torch.zeros(3)])
    assert not tensor.any() and not torch_private.is_flattened_by_fsdp1(tensor)


def test_what_is_read_from_autograd():
    weight, seen = torch.ones(3, requires_grad=True), []
    inner = weight * torch.arange(3.0)
    outer = inner.sum()
    assert torch_private.creation_number(inner.grad_fn) < torch_private.creation_number(outer.grad_fn)
    if hasattr(torch._C._autograd.SavedTensor, "data"):
        assert_same(list(torch_private.saved_tensors(inner.grad_fn)), [torch.arange(3.0)])

    def note(_):
        seen.append(torch_private.running_node().name())
        torch_private.call_after_backward(lambda: seen.append(weight.grad is not None))

    inner.register_hook(note)
    outer.backward()
    assert seen == ["MulBackward0", True]

    for calls in (3, 4):
        with torch_private.gradient_hook([weight], seen.append):
            (loss := weight.sum()).backward()
        loss.backward()
        assert len(seen) == calls and type(loss.grad_fn.next_functions[0][0]) is torch_private.LEAF_NODE


@pytest.mark.filterwarnings("error")
def test_what_is_read_from_optimizers():
    fused, plain = (torch.optim.AdamW([torch.ones(1)], fused=each) for each in (True, False))
    assert torch_private.unscales_in_its_step(fused) and not torch_private.unscales_in_its_step(plain)
    plain.register_step_pre_hook(print)
    assert torch_private.step_hooks(plain) == {"step_pre_hook": [print], "step_post_hook": []}
    unused = torch.optim.AdamW([weight := torch.ones(1, requires_grad=True)], lr=0.5)
    torch_private.create_missing_state(unused)
    assert unused.state[weight] and (weight.item(), weight.grad, unused.param_groups[0]["lr"]) == (
        1,
        None,
        0.5,
    )
    scheduler = torch.optim.lr_scheduler.StepLR(fused, 1)
    torch_private.note_step_for_schedulers(fused)
    scheduler.step()
    chained = torch.optim.lr_scheduler.ChainedScheduler([scheduler])
    assert torch_private.child_states(chained.state_dict()) == [scheduler.state_dict()]


def test_what_is_read_from_wrappers():
    model = torch.compile(torch.nn.Sequential(checkpoint_wrapper(torch.nn.Linear(1, 1))), backend="eager")
    assert [plain_name(name) for name, _ in model.named_parameters()] == ["0.weight", "0.bias"]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        sharded = distribute_tensor(torch.ones(3), init_device_mesh("cpu", (1,)), [Shard(0)])
        assert type(torch_private.local_shard(sharded)) is torch.Tensor
        wrapper = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        assert not torch_private.reduces_in_its_own_way(wrapper)
        assert torch_private.default_store().add("count", 1) == 1
        torch_private.broadcast_from_first([flags := torch.tensor([True, False])], dist.group.WORLD, 8)
        assert flags.tolist() == [True, False]
        with torch_private.compiling_for_ddp(5):
            assert type(wrapper)._get_active_ddp_module().bucket_bytes_cap == 5
        layer = fully_shard(torch.nn.Linear(1, 1), mesh=sharded.device_mesh)
        assert [list(map(id, unit)) for unit in torch_private.fsdp_units(layer)] == [
            [*map(id, layer.parameters())]
        ]
        wrapper.register_comm_hook(None, allreduce_hook)
        assert torch_private.reduces_in_its_own_way(wrapper)
    finally:
        dist.destroy_process_group()


def test_no_other_file_uses_a_private_name_of_torchs_or_of_an_optimizers():
    """A private attribute may be reached only from the package that defines it."""
    package = ROOT / "lightning_stable_opt"
    trees = {path.relative_to(package): ast.parse(path.read_text("utf-8")) for path in package.rglob("*.py")}
    allowed = {
        "_getframe",
        "_replace",
        "_fields",
        "_make",
        "_asdict",
        "_get_parent",
        "_get_parent_container",
        "_key",
    }  # the last two are OmegaConf's
    defined = {}
    for path, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) or isinstance(getattr(node, "ctx", None), ast.Store):
                name = getattr(node, "name", None) or getattr(node, "attr", None) or getattr(node, "id", None)
                defined.setdefault(path.parts[0], set()).add(name)
    strays = [
        f"{path}: {node.attr}"
        for path, tree in trees.items()
        if path.name not in ("torch_private.py", "compat.py")
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
        if node.attr not in allowed | defined[path.parts[0]]
    ]
    assert strays == []
