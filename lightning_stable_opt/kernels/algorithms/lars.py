"""LARS. Its own sum is Σw², and its ratio the trust ratio. Where it does not adapt they are 0 and NaN."""

from typing import NamedTuple

from lightning_stable_opt.kernels.spec import Algorithm, Encoding, Options, Slot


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


_EXAMPLE = LarsScalars(0.5, 0.1, 0.9, 0.9, 0.8, 0.4, 0.01, True, True, True, True)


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
        )

    def ratio_name(self, options: Options) -> str | None:
        return "trust_ratio" if _adapts(options) else None


LARS = _Lars()


def _adapts(options: Options) -> bool:
    return options["adapt"] and (options["weight_decay"] != 0 or options["always_adapt"])
