"""The torch back end works in pieces, so its temporaries do not grow with a tensor."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_stable_opt.kernels import torch_backend
from tests.support import OPTIMIZERS, assert_same, give_gradients, parameters, train


class LargestTemporary(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.elements = max(self.elements, result.numel())
        return result


def awkward(dtype):
    """A vector, rows longer than a piece, channels last, and gaps in memory."""
    vector, wide, image, gaps = parameters([(4500,), (2, 3, 1100), (9, 8, 8, 8), (70, 140)], dtype)
    image.data, gaps.data = image.data.contiguous(memory_format=torch.channels_last), gaps.data[:, ::2]
    return [vector, wide, image, gaps]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_pieces_bound_the_temporaries_and_leave_the_result_as_it_is(name, dtype, monkeypatch):
    # Only a scale from the sums, which pieces add in another order, could change a bit.
    options = {"update_clipping": False} if name == "stableadamw" else {"adapt": False, "lr": 0.1}
    whole, cut = (OPTIMIZERS[name](awkward(dtype), backend="torch", **options) for _ in range(2))
    expected = train(whole, [0, 1])
    monkeypatch.setattr(torch_backend, "MOST_ON_CPU", 1024)
    give_gradients(params := train(cut, [0]), 1)
    with LargestTemporary() as largest:
        cut.step()
    assert largest.elements == 1024
    assert_same(params, expected)
    assert_same(cut.state_dict()["state"], whole.state_dict()["state"])
    torch.testing.assert_close(cut.grad_norms, whole.grad_norms, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_scale_is_that_of_the_whole_tensor(name, monkeypatch):
    monkeypatch.setattr(torch_backend, "MOST_ON_CPU", 1024)
    cut, fused = (
        train(OPTIMIZERS[name](parameters([(3, 1500)], torch.float64), backend=backend), [0, 1, 6])
        for backend in ("torch", "numba")
    )
    assert_same(cut, fused, 1e-12)


@pytest.mark.parametrize("state_dtype", [None, torch.int8], ids=str)
def test_the_bound_holds_on_an_accelerator(state_dtype):
    weight = torch.empty(3, 2**21, device="meta", dtype=torch.bfloat16)
    weight.grad = torch.empty_like(weight)
    optimizer = OPTIMIZERS["stableadamw"]([weight], state_dtype=state_dtype)
    optimizer.step()
    with LargestTemporary() as largest:
        optimizer.step()
    assert largest.elements == 2**21
