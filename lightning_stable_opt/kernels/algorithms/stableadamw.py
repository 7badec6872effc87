"""StableAdamW. Its own sum is Σu²/max(v, eps²), and its ratio the RMS that follows from that."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_stable_opt.kernels.spec import OWN_SUM, Algorithm, Encoding, MicroBatch, Options, Scalars, Slot

_TINY = torch.finfo(torch.float32).tiny


class AdamScalars(NamedTuple):
    lr: float
    decay: float  # the share of w that a step removes, before update clipping
    beta1: float  # both betas have the bias correction folded in
    beta2: float
    one_minus_beta1: float  # subtracted in float64: float32 would lose most digits
    one_minus_beta2: float
    eps: float
    eps_sq: float
    update_clipping: bool
    skip_nonfinite: bool
    # Only a step's last micro-batch has this: see `micro_batch_scalars`.
    cross: float = 0.0


_EXAMPLE = AdamScalars(0.25, 0.125, 0.8, 0.9, 0.2, 0.1, 0.01, 1e-4, update_clipping=True, skip_nonfinite=True)


class _StableAdamW(Algorithm):
    name = "stableadamw"
    fields: tuple[str, ...] = AdamScalars._fields[:-1]
    examples = _EXAMPLE, _EXAMPLE._replace(update_clipping=False, lr=0.1)
    can_step_moments_only = True

    def slots(self, options: Options, encoding: Encoding) -> tuple[Slot, ...]:
        return (
            Slot("exp_avg", encoding, bound="exp_avg_sq"),
            Slot("exp_avg_sq", encoding, noise_shift=16, signed=False),
        )

    def scalars(self, options: Options, step: int, fresh: bool) -> AdamScalars:
        beta1, beta2 = options["betas"]
        rest1, rest2 = (1 - beta1) / (1 - beta1**step), (1 - beta2) / (1 - beta2**step)
        # The floor keeps a zero gradient from becoming 0/0 when eps is zero or its square underflows.
        eps = max(options["eps"], _TINY)
        return AdamScalars(
            lr=options["lr"],
            decay=decay_of(options),
            beta1=1 - rest1,
            beta2=1 - rest2,
            one_minus_beta1=rest1,
            one_minus_beta2=rest2,
            eps=eps,
            eps_sq=max(eps * eps, _TINY),
            update_clipping=options["update_clipping"],
            skip_nonfinite=options["skip_nonfinite"],
        )

    def ratio_name(self, options: Options) -> str:
        return "rms"

    def obstacle_to_accumulating(self, options: Options) -> None:
        return None

    def for_micro_batch(self, part: MicroBatch) -> Algorithm:
        return CLOSING if part.last else self

    def micro_batch_scalars(self, options: Options, step: int, fresh: bool, part: MicroBatch) -> Scalars:
        """Both moments decay once in a step, and take in each of its k gradients. That is exact for m.

        The square of their sum also has cross terms, for which v takes in (1 − 1/k)·m² at the end.
        The RMS adds up the same terms, each divided by the v of its moment.
        """
        scalars = self.scalars(options, step, fresh)
        if part.earlier:
            scalars = scalars._replace(beta1=1.0, beta2=1.0)
        if part.last:
            return scalars._replace(cross=1 - 1 / (part.earlier + part.has_gradient))
        return scalars._replace(lr=0.0, decay=0.0)

    def adjust_sums(self, stats: Tensor, earlier: Tensor, coherence: Tensor) -> None:
        stats[:, OWN_SUM] += earlier


class _Closing(_StableAdamW):
    """The same formulas, compiled with the cross terms. Its measure pass reads m as well."""

    fields = AdamScalars._fields
    examples = _EXAMPLE._replace(cross=0.75), _EXAMPLE._replace(beta1=1.0, beta2=1.0, cross=0.5)


STABLEADAMW, CLOSING = _StableAdamW(), _Closing()


def decay_of(options: Options) -> float:
    decay = options["lr"] * options["weight_decay"]
    if decay == 0 or not options["decouple_lr"]:
        return decay
    if not options["max_lr"]:
        raise ValueError(f"decouple_lr needs max_lr above 0, got {options['max_lr']}. Pass the peak rate.")
    return decay / options["max_lr"]


def smallest_root(encoding: Encoding) -> float:
    """A gradient below this has a square that underflows in the second moment.

    There sqrt(v) may be 0 while m is not, and with a tiny eps the step would be huge. So the kernels divide
    by max(sqrt(v), min(|m|, this)), which is sqrt(v) wherever v has not underflowed.
    """
    stored, arithmetic = (
        torch.finfo(encoding.dtype if encoding.dtype.is_floating_point else torch.float32),
        torch.finfo(torch.promote_types(encoding.dtype, torch.float32)),
    )
    return max(stored.tiny * stored.eps, arithmetic.tiny) ** 0.5
