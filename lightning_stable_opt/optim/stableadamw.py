"""StableAdamW: AdamW with Adafactor's update clipping (Wortsman et al., arXiv 2304.13013)."""

import torch
from torch.optim.optimizer import ParamsT

from lightning_stable_opt.kernels.algorithms import STABLEADAMW, decay_of
from lightning_stable_opt.kernels.spec import COMPENSATION
from lightning_stable_opt.optim import checks
from lightning_stable_opt.optim.base import FusedOptimizer
from lightning_stable_opt.optim.checkpoint import Peer
from lightning_stable_opt.optim.checks import Group
from lightning_stable_opt.optim.state import State

SPIKE_RMS = 2.3  # by default, an update RMS above this counts as a spike
CHECKS: checks.Checks = {
    **checks.SHARED,
    "betas": checks.betas,
    "eps": checks.number(),
    "decouple_lr": checks.flag,
    "max_lr": checks.optional(checks.number()),
    "update_clipping": checks.flag,
}
_OPTIMIS_OTHERS = {"decouple_wd", "beta3", "k"}  # keys of its Adam, AdamW, RAdam, Adan and Ranger


def _from_optimi(own: State, group: Group) -> State:
    # Under release optimi gives every parameter an entry, and counts steps there; otherwise in the group.
    result = {key: value for key, value in own.items() if key not in ("group", "eps_sq", "mean_square")}
    compensation = own.get(COMPENSATION.key)
    if compensation is not None and not compensation.is_floating_point():
        del result[COMPENSATION.key]  # a placeholder for its Triton kernel
    return result | {"step": own.get("step", group.get("step"))} if "exp_avg" in own else {}


def _from_adamw(own: State, group: Group) -> State:
    """torch keeps the moments biased and corrects them on use; we keep them corrected."""
    result = dict(own)
    for key, beta in zip(("exp_avg", "exp_avg_sq"), group["betas"], strict=True):
        if key in own and (step := checks.step_count("A saved step count", own.get("step", 0))):
            wide = own[key].to(torch.promote_types(own[key].dtype, torch.float32))
            result[key] = wide / (1 - float(beta) ** step)
    return result


class StableAdamW(FusedOptimizer):
    """AdamW that lowers a tensor's learning rate while its second moment lags behind its gradients.

    For each tensor, at its own step t, with the bias correction folded in as b̂ = (bᵗ − b) / (bᵗ − 1)::

        m = b̂1·m + (1 − b̂1)·g                     v = b̂2·v + (1 − b̂2)·g²
        rms = sqrt(mean(g² / max(v, eps²)))       η = lr / max(1, rms)
        w = w − η·weight_decay·w − η·m / (sqrt(v) + eps)

    Args:
        params: Parameters, (name, parameter) pairs, or groups.
        lr: The learning rate.
        betas: Decay rates of the two moments.
        weight_decay: Decoupled weight decay.
        eps: Added to sqrt(v); its square is the floor of v in the RMS.
        decouple_lr: Decay by (η / max_lr)·weight_decay, which follows the schedule but not the peak rate.
        max_lr: The peak rate for `decouple_lr`. Defaults to the group's initial `lr`.
        kahan_sum: For 16-bit weights, keep each update's rounding error for the next (the default).
            False rounds the weights stochastically instead, and saves 2 bytes a parameter.
        return_norms: False makes the values of `grad_norms` None.
        update_clipping: False sets η = lr, which is AdamW.
        gradient_release: States that hooks will drive the steps; `step()` warns once if none do.
        state_dtype: The moments' dtype. Defaults to the weight's, but float32 for float16. With
            torch.int8 the moments and the Kahan compensation of all but small tensors take a byte each.
        skip_nonfinite: Leave a tensor and its moments alone when its gradient is NaN or infinite.
        backend: "auto", "torch", "numba" or "triton".

    Example:
        >>> weight = torch.nn.Parameter(torch.ones(4))
        >>> optimizer = StableAdamW([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> optimizer.grad_norms
        {'l1_norm': tensor(4.), 'l2_norm': tensor(2.)}
    """

    _ALGORITHM = STABLEADAMW
    _CHECKS = CHECKS
    _PEERS = (
        Peer("optimi's StableAdamW", {"beta1", "beta2", "decouple_lr"}, _from_optimi, (), _OPTIMIS_OTHERS),
        Peer("torch's AdamW", {"betas", "amsgrad"}, _from_adamw, ("update_clipping", "decouple_lr")),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 1e-2,
        eps: float = 1e-6,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        kahan_sum: bool | None = None,
        return_norms: bool = True,
        *,
        update_clipping: bool = True,
        gradient_release: bool = False,
        state_dtype: torch.dtype | str | None = None,
        skip_nonfinite: bool = True,
        backend: str = "auto",
    ) -> None:
        super().__init__(locals())

    def _settle(self, group: Group) -> None:
        super()._settle(group)
        if group["max_lr"] is None:
            group["max_lr"] = float(group["initial_lr" if "initial_lr" in group else "lr"])
        decay_of(checks.checked(group, CHECKS))
