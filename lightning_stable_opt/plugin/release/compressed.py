"""Keeping gradients in 8 bits, and stepping once the whole gradient is known.

No weight moves during backward, and code that touches `.grad` finds the decoded gradient there.
"""

from collections.abc import Callable, Iterable
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_stable_opt import torch_private
from lightning_stable_opt.backward import collectors, ddp
from lightning_stable_opt.backward.guard import Guard, Use
from lightning_stable_opt.backward.heap import Trimmer
from lightning_stable_opt.kernels.spec import SQUARES
from lightning_stable_opt.optim.compressed import GradientStore
from lightning_stable_opt.optim.norms import clip_factor
from lightning_stable_opt.optim.parameters import innermost, parameters_in
from lightning_stable_opt.optim.report import Report
from lightning_stable_opt.optim.shards import is_distributed
from lightning_stable_opt.optim.update import Policy, is_releasing
from lightning_stable_opt.plugin import scaling
from lightning_stable_opt.plugin.release.context import StepContext
from lightning_stable_opt.plugin.strategies import DDPReplacement, on_any_rank
from lightning_stable_opt.plugin.timeline import Role, Run, Subscriber, Timeline
from lightning_stable_opt.torch_private import gradient_of, local_shard, set_gradient

STEP_BUNDLE = 4 * 2**20  # bytes that are decoded at a time, at least


class _Edit(NamedTuple):
    """Lightning's unscaling or clipping, to be applied to a gradient when it is decoded."""

    factor: Tensor | None = None
    limit: float | None = None  # of clipping by value
    unscales: bool = False

    def apply(self, grad: Tensor) -> None:
        if self.limit is not None:
            local_shard(grad).clamp_(-self.limit, self.limit)
        elif self.factor is not None and not (self.factor.is_cpu and self.factor == 1):
            local_shard(grad).mul_(self.factor.to(grad.device))


class _Bundler(collectors.Bundler):
    def add(self, param: Tensor) -> None:
        # With create_graph=True the gradient's own graph is wanted, so it stays where it is.
        if (grad := gradient_of(param)) is not None and not grad.requires_grad:
            super().add(param)


class Compression(Subscriber):
    """The stored gradients of a fit. They last until they are cleared, as ordinary ones do."""

    ROLE = Role.COMPRESSION

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.store = GradientStore()
        self._guard = Guard(self._gradient_used, timeline.is_stepping, if_present=True)
        self._edits: dict[int, tuple[_Edit, ...]] = {}  # by the id of each stored parameter that has some
        self._contexts: dict[Optimizer, StepContext] = {}  # of each one's latest backward
        self._bundlers: list[_Bundler] = []  # of the backward that is running
        self._lent: list[Tensor] = []  # decoded for the user's code, while their codes are kept too

    def collect(self, context: StepContext, run: Run, trimmer: Trimmer) -> int:
        """Run a backward, and add its gradients to the sums. Returns the peak of live gradient bytes."""
        self._contexts[context.optimizer] = context
        self.restore(param for param in context.params if id(param) in self._edits)
        sink = trimmer.around(self._sink(context, averaged=False))
        bundler = _Bundler(sink, context.observations.units, context.gradient_bytes)
        self._bundlers.append(bundler)
        try:
            peak = collectors.collect(run, context.sized, bundler, (), self._guard.add)
        finally:
            self._bundlers.remove(bundler)
        return max(peak, bundler.most_held + self.store.nbytes)

    def bytes_at_step(self, context: StepContext) -> int:
        self._take_back()
        return context.gradient_bytes if _sees_all_gradients(context) else collectors.bytes_on(context.params)

    def average(self, context: StepContext, replicas: DDPReplacement) -> None:
        """In full precision, a bucket at a time. Every rank encodes the same mean with the same seeds."""
        absent = {id(p) for p in context.params if p not in self.store and gradient_of(p) is None}
        order = replicas.order_for(context.params)._replace(absent=absent)
        reducer = replicas.reducer(order, self._sink(context, averaged=True))
        for param in (param for bucket in order.buckets for param in bucket if id(param) not in absent):
            self.restore([param])
            reducer.add(param)
        reducer.finish()

    def _sink(self, context: StepContext, averaged: bool) -> collectors.Sink:
        """The rounding's seeds depend only on where the run stands, so that a resumed one has the same."""
        trainer, timeline = context.trainer, self._timeline
        backward = trainer.global_step, timeline.batch_idx, timeline.window.kept
        where = *backward, trainer.optimizers.index(context.optimizer), averaged
        places = {id(param): place for place, param in enumerate(context.params)}

        def add(params: list[Tensor], grads: list[Tensor]) -> None:
            self.store.add(params, grads, [hash((*where, places[id(param)])) % 2**48 for param in params])
            for param in params:
                self._guard.add(param)

        return add

    def _gradient_used(self, use: Use) -> None:
        for bundler in self._bundlers:
            bundler.finish()
        param = use.param
        if use.clears:
            self.clear(use.params)
        elif (
            self._bundlers
            or is_distributed(param)
            or param not in self.store
            or gradient_of(param) is not None
        ):
            self.restore([param])
        else:
            self._take_back(keep=1)  # a loop's variable still holds the last one
            self._guard.discard([param])
            set_gradient(param, self._decoded([param])[0])
            self._lent.append(param)

    def _take_back(self, keep: int = 0) -> None:
        """Free decoded gradients that were only read, so that a loop over all of them needs little memory."""
        while len(self._lent) > keep:
            param = self._lent.pop(0)
            if self._is_unchanged(param) and torch_private.free_gradient_if_unshared(param):
                self._guard.add(param)
            else:
                self._forget([param])

    def _is_unchanged(self, param: Tensor) -> bool:
        """By its values, since an edit through `.data` leaves no other trace. This waits for the device."""
        (decoded,), grad = self._decoded([param]), gradient_of(param)
        return type(grad) is Tensor and grad.layout is decoded.layout is torch.strided and grad.equal(decoded)

    def clear(self, params: Iterable[Tensor]) -> list[Tensor]:
        """Returns those that had a stored gradient."""
        self._forget(stored := self._stored(params))
        return stored

    def _forget(self, params: list[Tensor]) -> None:
        self._guard.discard(params)
        self.store.drop(params)
        for param in params:
            self._edits.pop(id(param), None)

    @torch.no_grad()
    def restore(self, params: Iterable[Tensor]) -> None:
        """Turn stored gradients into ordinary ones."""
        for param in self._stored(params):
            (grad,), own = self._decoded([param]), gradient_of(param)
            self._forget([param])
            with torch.set_grad_enabled(own is not None and own.requires_grad):
                set_gradient(param, grad if own is None else own + grad)

    def _stored(self, params: Iterable[Tensor]) -> list[Tensor]:
        self._take_back()
        return [param for param in params if param in self.store] if self._contexts else []

    def _stored_for(self, optimizer: Optimizer) -> list[Tensor]:
        """A parameter that also has an ordinary gradient, from a backward of the user's own, is restored."""
        if (context := self._contexts.get(optimizer)) is None:
            return []
        stored = self._stored(params := parameters_in(optimizer))
        self.restore([param for param in stored if gradient_of(param) is not None])
        if context.sharded:  # shards are measured with collectives, but a hook may have run on one rank alone
            missing = on_any_rank(context.trainer, [param not in self.store for param in params])
            self.restore(compress(params, missing))
        return self._stored(stored)

    @torch.no_grad()
    def _decoded(self, params: list[Tensor]) -> list[Tensor]:
        grads = self.store.decode(params)
        for param, grad in zip(params, grads, strict=True):
            for edit in self._edits.get(id(param), ()):
                edit.apply(grad)
        return grads

    def _edit(self, stored: list[Tensor], edit: _Edit) -> None:
        self._edits.update((id(param), (*self._edits.get(id(param), ()), edit)) for param in stored)

    def around_measure(self, run: Callable[[], Report], optimizer: Optimizer) -> Report:
        stored = self._stored_for(optimizer)
        edits = self._edits.get(id(stored[0]), ()) if stored else ()  # they are the same for all
        if any(edit.limit is not None for edit in edits):  # which leaves the norms unknown
            self.restore(stored)
        if not (stored := self._stored(stored)):
            return run()
        report = self.store.report(stored)
        for edit in edits:
            scaling.scaled_by(report, edit.factor)
        return Report.join([report, others]) if (others := run()).params else report

    def around_unscale(self, run: Run, optimizer: Optimizer) -> None:
        if not (stored := self._stored_for(optimizer)):
            run()
            return
        trainer = self._contexts[optimizer].trainer
        overflowed = ~self.store.report(stored).stats[:, SQUARES].sum().isfinite()
        scaling.unscale_with(run, trainer, optimizer, overflowed)
        self._edit(stored, _Edit(scaling.unscale_factor(trainer), unscales=True))

    @torch.no_grad()
    def around_clip(self, run: Run, optimizer: Optimizer, algorithm: str, limit: float) -> None:
        if not self._stored_for(optimizer):
            run()
            return
        edit = _Edit(limit=limit)
        if algorithm == "norm":
            # After this, Lightning finds nothing above the limit.
            edit = _Edit(clip_factor(self._timeline.measure(optimizer).norms()[1], limit))
        self._edit(self._stored_for(optimizer), edit)
        for grad in map(gradient_of, parameters_in(optimizer)):
            if grad is not None:
                edit.apply(grad)
        if algorithm == "norm":
            run()  # for its refusal of fused optimizers under mixed precision

    def before_scaled_step(self, optimizer: Optimizer) -> None:
        if stored := self._stored_for(optimizer):
            context = self._contexts[optimizer]
            is_unscaled = any(edit.unscales for edit in self._edits.get(id(stored[0]), ()))
            if not is_unscaled and (scaler := scaling.scaler_of(context.trainer)) is not None:
                scaler.unscale_(optimizer)  # which Lightning leaves out for a fused optimizer
            if innermost(optimizer) is not optimizer or _sees_all_gradients(context):
                self.restore(stored)

    def before_arithmetic(self, optimizer: Optimizer) -> None:
        """The optimizer's own step follows, for the gradients that are on the parameters."""
        if is_releasing(optimizer) or not (stored := self._stored_for(optimizer)):
            return
        context = self._contexts[optimizer]
        if _sees_all_gradients(context):
            self.restore(stored)
            return
        update = context.stepper.begin_update(Policy(is_measured=True))
        size = collectors.bundle_bytes(stored[0], sum(param.nbytes for param in stored), 0, 0)
        for params in ddp.buckets_of(stored, max(size, STEP_BUNDLE)):
            update.step(params, self._decoded(params))

    def loop_end(self) -> None:
        for context in list(self._contexts.values()):
            self.clear(context.params)
        self._contexts.clear()
        self._guard.close()


def _sees_all_gradients(context: StepContext) -> bool:
    """Whether the step needs them together, or has code of the user's in it that may look at them."""
    in_step = ("step", "step_pre_hook", "step_post_hook")
    suspects = context.checker.suspects([hook for hook in context.hooks if hook.name in in_step])
    is_compiled = torch_private.is_compiled(innermost(context.optimizer).step)
    return bool(context.stepper.obstacle) or is_compiled or any(hook.name in in_step for hook in suspects)
