"""No update at all: the measure pass over gradients that no step of ours will read."""

from lightning_stable_opt.kernels.spec import Algorithm, Encoding, Options, Scalars, Slot


class _Norms(Algorithm):
    name = "norms"
    fields = ("skip_nonfinite",)
    examples = ((True,),)
    updates = False

    def slots(self, options: Options, encoding: Encoding) -> tuple[Slot, ...]:
        return ()

    def scalars(self, options: Options, step: int, fresh: bool) -> Scalars:
        return (True,)


NORMS = _Norms()
