"""Whatever changes after a set of tensors has passed the check, it must not pass again."""

import pytest
import torch

from lightning_stable_opt import torch_private
from lightning_stable_opt.kernels import layout
from lightning_stable_opt.kernels.algorithms import STABLEADAMW
from lightning_stable_opt.kernels.spec import Floats, Kind

KIND = Kind(STABLEADAMW, torch.device("cpu"), torch.float32, STABLEADAMW.slots({}, Floats(torch.float32)))
SPOILERS = {
    "shape": lambda tensor: tensor.view(6, 4),
    "size": lambda tensor: tensor[:2],
    "dtype": lambda tensor: tensor.view(torch.int32),
    "strides": lambda tensor: tensor.mT.contiguous().mT,
    "overlap": lambda tensor: tensor[:1].expand(4, 6),
    "device": lambda tensor: tensor.to("meta"),
    "sparse": torch.Tensor.to_sparse,
    "lazily negated": torch._neg_view,
    "missing": lambda tensor: None,
}


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("column", range(4))
def test_a_change_in_any_tensor_is_seen(column, spoiler):
    tensors = [torch.ones(4, 6) for _ in KIND.tensors]
    unchanged = torch_private.guard_for(tensors)
    assert layout.is_flat(tensors, KIND.tensors) and unchanged(*tensors)
    tensors[column] = SPOILERS[spoiler](tensors[column])
    assert not unchanged(*tensors)
    if spoiler not in ("missing", "sparse"):  # which are mended or refused before this check
        assert not layout.is_flat(tensors, KIND.tensors)


@pytest.mark.parametrize(
    "view", [lambda t: t, torch.t, lambda t: t[1:], lambda t: t[:, 5], lambda t: t[3, 5]]
)
def test_a_storage_must_reach_the_last_element(view):
    tensor = view(torch.ones(4, 6))
    assert layout.fits_its_storage(tensor)
    tensor.untyped_storage().resize_(4 * 23)
    assert not layout.fits_its_storage(tensor)
