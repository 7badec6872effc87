"""The update rules, each with its scalars, state and formulas, and the passes over gradients alone."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_stable_opt.kernels import spec
from lightning_stable_opt.kernels.spec import Algorithm, Encoding, MicroBatch, Options, Slot
from lightning_stable_opt.kernels.values import Values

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


_ADAM = AdamScalars(0.25, 0.125, 0.8, 0.9, 0.2, 0.1, 0.01, 1e-4, update_clipping=True, skip_nonfinite=True)


class _StableAdamW(Algorithm[AdamScalars]):
    """Its own sum is Σu²/max(v, eps²), and its ratio is the RMS that follows from that."""

    name = "stableadamw"
    measured = "grad", "exp_avg", "exp_avg_sq"
    fields: tuple[str, ...] = AdamScalars._fields[:-1]
    examples = _ADAM, _ADAM._replace(update_clipping=False, lr=0.1)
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

    def _moments(self, s: AdamScalars, x: Values, g: Tensor, wants_m: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The new m and v, and the square that v has taken in."""
        m = s.beta1 * x["exp_avg"] + s.one_minus_beta1 * g if wants_m or s.cross else g
        square = g * g + s.cross * (m * m) if s.cross else g * g
        return m, s.beta2 * x["exp_avg_sq"] + s.one_minus_beta2 * square, square

    def own_sum(self, s: AdamScalars, x: Values, g: Tensor) -> Tensor:
        _, v, square = self._moments(s, x, g, wants_m=False)
        return square / v.clamp_min(s.eps_sq)

    def decide(self, s: AdamScalars, squares: Tensor, own: Tensor, total: float) -> tuple[Tensor, ...]:
        rms = (own / total).sqrt()
        clipped = (rms > 1) & (s.update_clipping > 0)
        scale = (rms.new_full((), 1) / rms).where(clipped, 1)
        return -s.lr * scale, -s.decay * scale, rms, clipped

    def update(
        self, s: AdamScalars, x: Values, g: Tensor, w: Tensor, minus_lr: Tensor, minus_decay: Tensor
    ) -> Tensor:
        m, v = x["exp_avg"], x["exp_avg_sq"] = self._moments(s, x, g, wants_m=True)[:2]
        root = v.sqrt().clamp_min(abs(m).clamp_max(smallest_root(x.slots["exp_avg_sq"].encoding)))
        if x.keeps_negative_zero:  # the same sum, but for a weight of -0
            return -(-minus_decay * w + -minus_lr * m / (root + s.eps))
        return minus_decay * w + minus_lr * m / (root + s.eps)

    def ratio_name(self, options: Options) -> str:
        return "rms"

    def for_micro_batch(self, micro: MicroBatch) -> Algorithm:
        return CLOSING if micro.last else self

    def micro_batch_scalars(self, scalars: AdamScalars, micro: MicroBatch) -> AdamScalars:
        """Both moments decay once in a step, and take in each of its k gradients. That is exact for m.

        The square of their sum also has cross terms, for which v takes in (1 − 1/k)·m² at the end.
        The RMS adds up the same terms, each divided by the v of its moment.
        """
        if micro.earlier:
            scalars = scalars._replace(beta1=1.0, beta2=1.0)
        if micro.last:
            return scalars._replace(cross=1 - 1 / (micro.earlier + micro.has_gradient))
        return scalars._replace(lr=0.0, decay=0.0)

    def adjust_sums(self, stats: Tensor, earlier: Tensor, coherence: Tensor) -> None:
        stats[:, spec.OWN_SUM] += earlier


class _Closing(_StableAdamW):
    """The same formulas, compiled with the cross terms. Its measure pass reads m as well."""

    fields = AdamScalars._fields
    examples = _ADAM._replace(cross=0.75), _ADAM._replace(beta1=1.0, beta2=1.0, cross=0.5)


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
    stored = torch.finfo(encoding.dtype if encoding.dtype.is_floating_point else torch.float32)
    arithmetic = torch.finfo(torch.promote_types(encoding.dtype, torch.float32))
    return max(stored.tiny * stored.eps, arithmetic.tiny) ** 0.5


class LarsScalars(NamedTuple):
    lr: float
    weight_decay: float
    momentum: float
    keep: float  # the new buffer is keep·buffer + take·direction
    take: float
    trust_coeff: float
    eps: float
    nesterov: bool
    adapt: bool
    trust_clip: bool
    skip_nonfinite: bool
    cap: float  # the rate that trust clipping compares with, which is `lr` except where no weight moves


_LARS = LarsScalars(0.5, 0.1, 0.9, 0.9, 0.8, 0.4, 0.01, True, True, True, True, cap=0.5)


class _Lars(Algorithm[LarsScalars]):
    """Its own sum is Σw², and its ratio is the trust ratio. Where it does not adapt they are 0 and NaN."""

    name = "lars"
    measured = "weight", "grad"
    state_options = ("momentum",)
    fields = LarsScalars._fields
    examples = _LARS, _LARS._replace(adapt=False, nesterov=False)

    def slots(self, options: Options, encoding: Encoding) -> tuple[Slot, ...]:
        # Not required, since it is created when momentum first needs it.
        return (Slot("momentum_buffer", encoding, required=False),) if options["momentum"] != 0 else ()

    def scalars(self, options: Options, step: int, fresh: bool) -> LarsScalars:
        # As in torch's SGD, the first buffer is the direction itself, without dampening.
        first = fresh or step == 1
        return LarsScalars(
            lr=options["lr"],
            weight_decay=options["weight_decay"],
            momentum=options["momentum"],
            keep=0.0 if first else options["momentum"],
            take=1.0 if first else 1 - options["dampening"],
            trust_coeff=options["trust_coeff"],
            eps=options["eps"],
            nesterov=options["nesterov"],
            adapt=_adapts(options),
            trust_clip=options["trust_clip"],
            skip_nonfinite=options["skip_nonfinite"],
            cap=options["lr"],
        )

    def own_sum(self, s: LarsScalars, x: Values, g: Tensor) -> Tensor:
        w = x.weight_if(s.adapt > 0)
        return w * w

    def decide(self, s: LarsScalars, squares: Tensor, own: Tensor, total: float) -> tuple:
        weight_norm, grad_norm = own.sqrt(), squares.sqrt()
        trust = s.trust_coeff * weight_norm / (grad_norm + s.weight_decay * weight_norm + s.eps)
        trust = trust.where((weight_norm > 0) & (grad_norm > 0), 1)
        clips = (s.adapt > 0) & (s.trust_clip > 0)
        capped = (trust >= s.cap) & clips  # compared before dividing, since lr may be 0
        if clips:
            trust = _where(clips, (trust / s.cap).where(~capped, 1), trust)
        return trust, -s.lr, _where(s.adapt > 0, trust, trust.new_full((), math.nan)), capped

    def update(
        self, s: LarsScalars, x: Values, g: Tensor, w: Tensor, trust: Tensor, minus_lr: Tensor
    ) -> Tensor:
        direction = trust * (g + s.weight_decay * w)
        if "momentum_buffer" not in x.slots:
            return minus_lr * direction
        step = x["momentum_buffer"] = s.take * direction + s.keep * x["momentum_buffer"]
        if s.nesterov:  # as a factor of 1, it decides which product Numba fuses with the sum
            step = _where(s.nesterov > 0, s.nesterov * direction + s.momentum * step, step)
        return minus_lr * step

    def ratio_name(self, options: Options) -> str | None:
        return "trust_ratio" if _adapts(options) else None

    def obstacle_to_accumulating(self, options: Options) -> str | None:
        """This holds for torch's SGD too."""
        if options["nesterov"]:
            return "Nesterov's step needs the whole gradient beside the buffer: pass nesterov=False"
        if not options["momentum"]:
            return "without momentum there is no buffer to accumulate in: pass momentum"
        return None

    def micro_batch_scalars(self, scalars: LarsScalars, micro: MicroBatch) -> LarsScalars:
        """The buffer decays once in a step, and takes in each gradient's direction. For SGD that is exact.

        LARS needs the norm of the whole gradient, and takes size·coherence·‖g‖ for it. So each micro-batch is
        scaled by its own norm, and a bad one can move the weight by no more than 1/size of a step.
        """
        scalars = scalars._replace(
            keep=1.0 if micro.earlier else scalars.keep, lr=scalars.lr if micro.last else 0.0
        )
        if not scalars.adapt:
            return scalars._replace(weight_decay=scalars.weight_decay * micro.last)
        return scalars._replace(
            take=scalars.take * micro.has_gradient,
            weight_decay=scalars.weight_decay / micro.size,
            trust_coeff=scalars.trust_coeff / micro.size,
            eps=scalars.eps / micro.size,
        )

    def adjust_sums(self, stats: Tensor, earlier: Tensor, coherence: Tensor) -> None:
        stats[:, spec.USED_SQUARES] *= coherence.square()


LARS = _Lars()


def _where(condition: Tensor | bool, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """Under torch, a condition on scalars alone is a bool."""
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    return chosen.where(condition, otherwise)


def _adapts(options: Options) -> bool:
    return options["adapt"] and (options["weight_decay"] != 0 or options["always_adapt"])


class _Measurement(Algorithm):
    """No update at all: the measure pass alone."""

    updates = False

    def __init__(self, name: str, *measured: str) -> None:
        self.name, self.measured = name, measured

    def gradient(self, x: Values) -> Tensor:
        """Where there is a sum of gradients, this adds to it or else writes it out, and gives that sum."""
        if "sum" not in self.measured:
            return x["grad"]
        adds = "grad" in self.measured
        total = x["grad"] + x["sum"] if adds else x["sum"]
        if x.weight_dtype is torch.float16:  # the norms must show that it will not fit
            total = (total * math.inf).where(abs(total) > 65504, total)
        x["sum" if adds else "weight"] = total
        return total


NORMS = _Measurement("norms", "grad")  # of gradients that no step of ours will read
ADD_TO_SUM = _Measurement("gradient_sum", "grad", "sum")  # in 8 bits; the norms are those of the new sum
DECODE_SUM = _Measurement("gradient_sum", "weight", "sum")  # into the tensor in the weight's place
SUM_SLOTS = (
    Slot("sum", spec.SignedRoots(), noise_shift=16),
    Slot("sum_scale", spec.Floats(torch.float32), "block", signed=False),
)
