"""LARS. Its own sum is Σw², and its ratio the trust ratio. Where it does not adapt they are 0 and NaN."""

from typing import NamedTuple

from torch import Tensor

from lightning_stable_opt.kernels.spec import (
    USED_SQUARES,
    Algorithm,
    Encoding,
    MicroBatch,
    Options,
    Scalars,
    Slot,
)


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


_EXAMPLE = LarsScalars(0.5, 0.1, 0.9, 0.9, 0.8, 0.4, 0.01, True, True, True, True, cap=0.5)


class _Lars(Algorithm):
    name = "lars"
    fields = LarsScalars._fields
    examples = _EXAMPLE, _EXAMPLE._replace(adapt=False, nesterov=False)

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

    def ratio_name(self, options: Options) -> str | None:
        return "trust_ratio" if _adapts(options) else None

    def obstacle_to_accumulating(self, options: Options) -> str | None:
        return obstacle_for_momentum(options)

    def micro_batch_scalars(self, options: Options, step: int, fresh: bool, part: MicroBatch) -> Scalars:
        """The buffer decays once in a step, and takes in each gradient's direction. For SGD that is exact.

        LARS needs the norm of the whole gradient, and takes size·coherence·‖g‖ for it. So each micro-batch is
        scaled by its own norm, and a bad one can make no more than its part of a step.
        """
        scalars = self.scalars(options, step, fresh)
        scalars = scalars._replace(
            keep=1.0 if part.earlier else scalars.keep, lr=scalars.lr if part.last else 0.0
        )
        if not scalars.adapt:
            return scalars._replace(weight_decay=scalars.weight_decay * part.last)
        return scalars._replace(
            take=scalars.take * part.has_gradient,
            weight_decay=scalars.weight_decay / part.size,
            trust_coeff=scalars.trust_coeff / part.size,
            eps=scalars.eps / part.size,
        )

    def adjust_sums(self, stats: Tensor, earlier: Tensor, coherence: Tensor) -> None:
        stats[:, USED_SQUARES] *= coherence.square()


LARS = _Lars()


def obstacle_for_momentum(options: Options) -> str | None:
    if options["nesterov"]:
        return "Nesterov's step needs the whole gradient beside the buffer: pass nesterov=False"
    return (
        None if options["momentum"] else "without momentum there is no buffer to accumulate in: pass momentum"
    )


def _adapts(options: Options) -> bool:
    return options["adapt"] and (options["weight_decay"] != 0 or options["always_adapt"])
