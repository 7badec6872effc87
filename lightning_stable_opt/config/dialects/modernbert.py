"""ModernBERT's YAML is our own form. Its saved optimizer state has the two groups in the other order."""

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict


def reorder_groups(optimizer: Optimizer, saved: StateDict) -> StateDict | None:
    """A hook for `load_state_dict`, for state that has the tensors without weight decay first."""
    ours, theirs = optimizer.param_groups, saved.get("param_groups", [])
    if [group.get("name") for group in ours] != ["default", "default_no_decay"] or len(theirs) != 2:
        return None
    first, second = theirs
    if "name" in first or first.get("weight_decay") or len(first["params"]) != len(ours[1]["params"]):
        return None
    # With no decay in either group, only the shapes tell the order.
    for key, param in zip(first["params"], ours[1]["params"], strict=True):
        moments = (value for value in saved["state"].get(key, {}).values() if isinstance(value, Tensor))
        if any(moment.ndim > param.ndim for moment in moments):
            return None
    return {**saved, "param_groups": [{**second, "name": "default"}, {**first, "name": "default_no_decay"}]}
