"""One step of each algorithm on tensors that the caller keeps. Both functions return the gradient norms."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_stable_opt.kernels.algorithms import LARS, STABLEADAMW
from lightning_stable_opt.kernels.spec import COMPENSATION, Algorithm, Floats, Slot
from lightning_stable_opt.optim import checks, state
from lightning_stable_opt.optim.lars import CHECKS as LARS_CHECKS
from lightning_stable_opt.optim.lars import check_nesterov
from lightning_stable_opt.optim.parameters import Names
from lightning_stable_opt.optim.plan import Planner, Settings, Work
from lightning_stable_opt.optim.report import Report, Skips
from lightning_stable_opt.optim.stableadamw import CHECKS as STABLEADAMW_CHECKS

__all__ = ["lars", "stableadamw"]

_Norms = tuple[Tensor, Tensor] | tuple[None, None]
_Tensors = Sequence[Tensor | None]


def stableadamw(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    eps_sqs: Sequence[Tensor],
    kahan_comps: _Tensors | None = None,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    step: Tensor,
    decouple_lr: bool = False,
    max_lr: float | None = None,
    kahan_sum: bool = False,
    return_norms: bool = True,
) -> _Norms:
    """Take one `StableAdamW` step in place, add 1 to `step`, and return the L1 and L2 gradient norms.

    `eps_sqs` holds eps² for each tensor, as in optimi's function. Keep `step` on the CPU, or reading it
    waits for the device. `decouple_lr` needs `max_lr`. With `kahan_sum`, each 16-bit parameter needs its
    entry in `kahan_comps`. A tensor with a non-finite gradient is skipped.
    """
    arguments = locals() | {"betas": (beta1, beta2), "update_clipping": True}
    square = checks.number()("eps", eps) ** 2
    for floor in (each for each in eps_sqs if each.is_cpu):  # one on a device cannot be read without waiting
        rounding = torch.finfo(floor.dtype)
        if not math.isclose(floor, square, rel_tol=0.01, abs_tol=rounding.tiny * rounding.eps):
            raise ValueError(f"eps_sqs must hold eps² = {square:g}, got {float(floor):g}")
    kept = {"exp_avg": exp_avgs, "exp_avg_sq": exp_avg_sqs, COMPENSATION.key: kahan_comps}
    return _step(STABLEADAMW, STABLEADAMW_CHECKS, arguments, kept)


def lars(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    momentum_buffers: _Tensors | None,
    kahan_comps: _Tensors | None = None,
    *,
    lr: float,
    step: Tensor,
    momentum: float = 0,
    dampening: float = 0,
    weight_decay: float = 0,
    nesterov: bool = False,
    trust_coeff: float = 1e-3,
    eps: float = 1e-8,
    trust_clip: bool = False,
    always_adapt: bool = False,
    adapt: bool = True,
    kahan_sum: bool = False,
    return_norms: bool = True,
) -> _Norms:
    """Take one `LARS` step, in the manner of `stableadamw`.

    Start with `step` at 0 and buffers of zeros. Without momentum the buffers are not used and may be None.
    """
    arguments = dict(locals())
    check_nesterov(arguments)
    kept = {"momentum_buffer": momentum_buffers, COMPENSATION.key: kahan_comps}
    return _step(LARS, LARS_CHECKS, arguments, kept)


def _step(
    algorithm: Algorithm, rules: checks.Checks, arguments: checks.Group, kept: Mapping[str, _Tensors | None]
) -> _Norms:
    """`arguments` are the function's, by name. `kept` has each slot's list; messages add an s to its key."""
    options = checks.checked(arguments | {"state_dtype": None, "skip_nonfinite": True}, rules)
    params, grads, count = list(arguments["params"]), list(arguments["grads"]), arguments["step"]
    if not isinstance(count, Tensor) or count.numel() != 1 or count < 0:
        raise ValueError(f"step must be a tensor that holds the number of steps taken, got {count!r}")
    dtypes = {param.dtype for param in params}
    slots = [slot for dtype in dtypes for slot in state.slots_for(algorithm, options, dtype)]
    columns = {"grad": grads} | {slot.key: kept[slot.key] or () for slot in slots}
    for key, column in columns.items():
        if len(column) != len(params):
            raise ValueError(f"{key}s has {len(column)} entries for {len(params)} params")

    names, taken = Names(), checks.step_count("step", count)
    names.add((f"params[{place}]", param) for place, param in enumerate(params))
    for param, grad in zip(params, grads, strict=True):
        if not isinstance(grad, Tensor):
            raise ValueError(f"grads has {grad!r} for {names.describe(param)}. Leave that parameter out.")
    states = [dict(zip(columns, own, strict=True), step=taken) for own in zip(*columns.values(), strict=True)]
    settings = [Settings(algorithm, options, "auto")] * len(params)
    work = Work(params, params, grads, states, settings, list(range(len(params))), names)
    report = Report.join(_planner.step(work))
    Skips(names).add(report)
    count.add_(1)
    return report.norms() if arguments["return_norms"] else (None, None)


def _prepare(
    param: Tensor, own: state.State, settings: Settings, names: Names
) -> tuple[tuple[Slot, ...], bool]:
    """The caller's tensors cannot be replaced, so each slot takes the dtype that it is given."""
    checks.parameter(param, names.describe, stepped=True)
    slots = state.slots_for(settings.algorithm, settings.options, param.dtype)
    for key in ("grad", *(slot.key for slot in slots)):
        if problem := _misfit(own[key], param, must_be_sharded_alike=key != "grad"):
            raise ValueError(f"In {key}s, the entry for {names.describe(param)} {problem}")
    return tuple(slot._replace(encoding=Floats(own[slot.key].dtype)) for slot in slots), False


def _misfit(tensor: object, param: Tensor, must_be_sharded_alike: bool) -> str | None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in checks.WEIGHT_DTYPES:
        return f"is {getattr(tensor, 'dtype', tensor)!r}, and must be a real floating-point tensor"
    for fact in ["layout", "shape", "device"] + (["placements"] if must_be_sharded_alike else []):
        if (found := getattr(tensor, fact, None)) != (needed := getattr(param, fact, None)):
            return f"has the {fact} {found}, and needs {needed}"
    return None


_planner = Planner(_prepare)
