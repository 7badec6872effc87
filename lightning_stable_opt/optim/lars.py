"""LARS and LARC: SGD with a learning rate for each layer (You et al., arXiv 1708.03888), as timm has it."""

import torch
from torch.optim.optimizer import ParamsT

from lightning_stable_opt._messages import warn
from lightning_stable_opt.kernels import algorithms
from lightning_stable_opt.optim import checks
from lightning_stable_opt.optim.base import FusedOptimizer
from lightning_stable_opt.optim.checkpoint import Peer
from lightning_stable_opt.optim.checks import Group
from lightning_stable_opt.optim.state import State

CHECKS: checks.Checks = {
    **checks.SHARED,
    "momentum": checks.number(),
    "dampening": checks.number(high=1),
    "nesterov": checks.flag,
    "trust_coeff": checks.number(),
    "eps": checks.number(),
    "trust_clip": checks.flag,
    "always_adapt": checks.flag,
    "adapt": checks.flag,
}


def check_nesterov(group: Group) -> None:
    if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
        raise ValueError(
            "nesterov needs momentum above 0 and no dampening, "
            f"got momentum={group['momentum']} and dampening={group['dampening']}"
        )


def _from_sgd(own: State, group: Group) -> State:
    # There is no step count, and all that matters is that the next step is not the first.
    kept = {key: value for key, value in own.items() if value is not None}
    return kept | {"step": 1} if "momentum_buffer" in kept else kept


class LARS(FusedOptimizer):
    """SGD that scales each tensor's step by the ratio of its weight's norm to its gradient's.

    For each tensor::

        r = trust_coeff·‖w‖ / (‖g‖ + weight_decay·‖w‖ + eps), or 1 if either norm is 0
        r = min(r / lr, 1)                     with trust_clip
        d = r·(g + weight_decay·w)

    and then torch's SGD on d. A group with no weight decay has r = 1, unless `always_adapt` is set.

    Args:
        params: Parameters, (name, parameter) pairs, or groups.
        lr: The learning rate.
        momentum: As in torch's SGD. With 0, no buffer is kept.
        dampening: As in torch's SGD.
        weight_decay: An L2 penalty, added to the gradient.
        nesterov: As in torch's SGD.
        trust_coeff: The factor of the trust ratio.
        eps: Added to the trust ratio's denominator.
        trust_clip: Cap a layer's rate at `lr`, which is LARC.
        always_adapt: Adapt also where `weight_decay` is 0.
        adapt: False makes a group plain SGD.

    The other arguments are those of `StableAdamW`.

    Example:
        >>> weight = torch.nn.Parameter(torch.ones(4))
        >>> optimizer = LARS([weight], lr=1.0, trust_coeff=0.1, always_adapt=True)
        >>> (1000 * weight).sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000, 0.9000, 0.9000])
    """

    _ALGORITHM = algorithms.LARS
    _CHECKS = CHECKS
    _PEERS = (
        Peer("timm's Lars", {"momentum", "dampening", "nesterov", "trust_coeff"}, _from_sgd),
        Peer("torch's SGD", {"momentum", "dampening", "nesterov", "maximize"}, _from_sgd, ("adapt",)),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1.0,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        trust_coeff: float = 1e-3,
        eps: float = 1e-8,
        trust_clip: bool = False,
        always_adapt: bool = False,
        *,
        adapt: bool = True,
        kahan_sum: bool | None = None,
        return_norms: bool = True,
        gradient_release: bool = False,
        state_dtype: torch.dtype | str | None = None,
        skip_nonfinite: bool = True,
        backend: str = "auto",
    ) -> None:
        super().__init__(locals())
        asked = [group for group in self.param_groups if group["adapt"] and group["params"]]
        if asked and not any(group["weight_decay"] or group["always_adapt"] for group in asked):
            warn(
                "This LARS is plain SGD: a tensor adapts only where it has weight decay, and none has. Set "
                "weight_decay, or always_adapt=True. If plain SGD is what you want, set adapt=False."
            )

    def _checked(self, group: Group) -> Group:
        group = super()._checked(group)
        check_nesterov(group)
        return group
