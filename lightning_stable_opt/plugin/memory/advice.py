"""Changes that would lower the peak. Each one's saving comes from replaying the trace as it would be."""

import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby

import torch
from lightning.pytorch import Trainer
from torch.optim import SGD, Adam, AdamW, Optimizer

from lightning_stable_opt._messages import mib
from lightning_stable_opt.kernels.spec import COMPENSATION, SCALED
from lightning_stable_opt.optim.base import FusedOptimizer
from lightning_stable_opt.optim.parameters import parameters_in, parts_of, plain_name
from lightning_stable_opt.optim.state import SMALLEST
from lightning_stable_opt.plugin.memory.trace import ACTIVATIONS, GRADIENTS, OTHER, Allocation, Span, Trace
from lightning_stable_opt.plugin.release.compressed import STEP_BUNDLE
from lightning_stable_opt.plugin.timeline import Phase
from lightning_stable_opt.torch_private import local_shard

_WORTHWHILE = 0.03  # of the peak
_CODE_BYTES = 1 + 4 / SCALED  # for an element in 8 bits, with its share of a scale
_CHUNK = 128  # rows of logits
_LOOKUP, _SOFTMAX = "embedding_dense_backward", "_log_softmax"
_CAN_CHECKPOINT = "supports_gradient_checkpointing"  # an attribute of Hugging Face's models
_CHECKPOINTING = """import functools, torch.utils.checkpoint as checkpoint
for block in self.get_submodule("{}"):
    block.forward = functools.partial(checkpoint.checkpoint, block.forward, use_reentrant=False)"""
_CHUNKED_LOSS = f"""options = torch.nn.LinearCrossEntropyOptions(
    batch_chunk_size={_CHUNK}, chunking_method=None, acc_policy="compact")
loss = torch.nn.functional.linear_cross_entropy(
    hidden.flatten(0, -2), head.weight, targets.flatten(), linear_bias=head.bias, options=options)"""

Changes = Iterator[tuple[str, Iterable[Span]]]  # what to do, and all of the step's memory once that is done


class Advisor:
    def __init__(self, trainer: Trainer, trace: Trace) -> None:
        self._trainer, self._trace, self._optimizers = trainer, trace, parts_of(trainer.optimizers)
        modules = {plain_name(name): each for name, each in trainer.lightning_module.named_modules()}
        self._hugging_face = {name: m for name, m in modules.items() if getattr(m, _CAN_CHECKPOINT, False)}
        self._layer_with = {getattr(each, "out_features", 0): name for name, each in modules.items()}
        self._activations = [each for each in trace.allocations if each.kind == ACTIVATIONS]
        softmaxes = (each for each in self._activations if each.operator == _SOFTMAX)
        self._softmax = top = max(softmaxes, key=lambda each: each.size, default=None)
        alike = (each for each in self._activations if top and each.columns == top.columns)
        self._logits = {each for each in alike if top and 4 * each.size > top.size}

    def advise(self, peak: int, modes: dict[bool, str], rows: int) -> list[str]:
        """`modes` are those of the values of `exact` left to try, and `rows` is a micro-batch's size."""

        def savings(*changes: Changes) -> list[tuple[float, str]]:
            peaks = ((self._trace.bytes_over_time(spans).max(), text) for text, spans in chain(*changes))
            return [(peak - new, text) for new, text in peaks if peak - new > _WORTHWHILE * peak]

        ours = savings(self._release(modes))
        if len(ours) == 2 and ours[1][0] - ours[0][0] <= _WORTHWHILE * peak:
            del ours[1]  # the exact setting does as well
        ours += savings(*map(self._smaller_state, self._optimizers))
        if self._trainer.strategy.root_device.type == "cpu" and "numba" not in sys.modules:
            ours = [(size, f"{text}\n# This may load Numba, which takes 110 MiB.") for size, text in ours]
        others = savings(self._checkpointing(), self._chunked_loss(), self._bfloat16(), self._half(rows))
        others += savings(*map(self._fused, self._optimizers))
        advice = [f"Save about {mib(size)}: {text}" for size, text in sorted(ours + others, reverse=True)]
        no_help = "This package cannot help further: its settings are on already, or would save under 3%."
        return advice if ours else [*advice, no_help]

    def _scaled(self, factor: Callable[[Allocation], float]) -> list[Span]:
        return [each.span(factor(each)) for each in self._trace.allocations]

    def _release(self, modes: dict[bool, str]) -> Changes:
        trace = self._trace
        largest = max((each.size for each in trace.allocations if each.kind == GRADIENTS), default=1)
        total = trace.bytes_over_time(self._scaled(lambda each: each.kind == GRADIENTS))[-1]
        copies = min(trace.bytes_over_time(self._scaled(_is_temporary)).max() / largest, 2)  # in its step

        def spans(each: Allocation, mode: str) -> Iterator[Span]:
            if each.kind != GRADIENTS:
                yield each.span(mode == "ordinary" or not _is_temporary(each))
            elif each.arrived is None:  # a part of a sum; a tied embedding's goes straight into the head's
                yield each.span(each.operator != _LOOKUP)
            elif each.start:  # the last step's gradients are freed before the forward in any mode
                yield each.size * all(x.operator != _LOOKUP for x in each.sources), each.start, each.arrived
                kept = {"ordinary": 1, "compressed": _CODE_BYTES / each.dtype.itemsize, "released": 0}[mode]
                yield each.size * kept, each.arrived, each.end
                yield each.size * (1 + copies) * (mode == "released"), each.arrived, each.arrived + 1

        decoded = max(largest, min(total, STEP_BUNDLE)) + largest * copies
        for exact, mode in modes.items():
            how = "with the same weights" if exact else "which trains about as well, though not bit for bit"
            line = f"Trainer(callbacks=[GradientRelease({'' if exact else 'exact=False'})])"
            after = [span for each in trace.allocations for span in spans(each, mode)]
            after += [(decoded * (mode == "compressed"), trace.now, trace.now + 1)]
            yield f"hold fewer gradients, {how}:\n{line}", after

    def _smaller_state(self, optimizer: Optimizer) -> Changes:
        state = {each for each in self._trace.allocations if each.optimizer is optimizer}
        coded = {each for each in state if each.size >= SMALLEST * each.dtype.itemsize}
        spans = self._scaled(lambda x: _CODE_BYTES / x.dtype.itemsize if x in coded else not _is_temporary(x))
        name, start = type(optimizer).__name__, "keep the state in 8 bits."
        if isinstance(optimizer, FusedOptimizer):
            if all(group["state_dtype"] is not torch.int8 for group in optimizer.param_groups):
                yield f"{start} Pass to {name}:\nstate_dtype=torch.int8", spans
            spans = self._scaled(lambda each: each not in state or each.operator != COMPENSATION.key)
            yield f"round stochastically in place of Kahan's sum. Pass to {name}:\nkahan_sum=False", spans
        elif coded and (call := _replacement(optimizer)):
            call += ", kahan_sum=False" * any(each.element_size() == 2 for each in parameters_in(optimizer))
            yield f"{start} Replace {name} by:\n{call}, state_dtype=torch.int8)", spans

    def _fused(self, optimizer: Optimizer) -> Changes:
        if "fused" in optimizer.defaults and not optimizer.defaults["fused"]:
            text = f"step without temporaries. Pass to {type(optimizer).__name__}:\nfused=True"
            yield text, self._scaled(lambda each: not _is_temporary(each))

    def _checkpointing(self) -> Changes:
        trace = self._trace
        runs = groupby(self._activations, lambda each: trace.blocks.get(each.module))
        calls = [(block.rpartition(".")[0], list(made)) for block, made in runs if block]
        # A block that runs in backward is checkpointed already.
        done = {stack for stack, made in calls if made[-1].phase is Phase.BACKWARD}
        changed: dict[Allocation, list[Span]] = {}
        lines: dict[str, str] = {}
        for stack, (*inner, output) in calls:
            saved = [x for x in inner if x.end > trace.now or trace.phases[x.end] is not Phase.FORWARD]
            if saved and stack not in done:
                left, again = output.start + 1, min(each.end for each in saved) - 1
                changed |= {x: [(x.size, x.start, left), (x.size, again, x.end)] for x in saved}
                changed[output] = [(output.size, output.start, max(again, output.end))]
                lines[stack] = _CHECKPOINTING.format(stack)
        for owner, model in reversed(self._hugging_face.items()):
            word = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
            line = f'self.get_submodule("{owner}").{word}_checkpointing_enable({{"use_reentrant": False}})'
            lines |= {stack: line for stack in lines if stack.startswith(f"{owner}.")}
        text = f"checkpoint each block in {', '.join(lines)}, which then runs twice, with any batch norm."
        spans = (span for each in trace.allocations for span in changed.get(each, [each.span()]))
        yield "\n".join([f"{text} End __init__ with:", *dict.fromkeys(lines.values())]), spans

    def _chunked_loss(self) -> Changes:
        is_chunked = any(each.operator == _SOFTMAX and each.phase is Phase.BACKWARD for each in self._logits)
        if not is_chunked and (top := self._softmax) and (head := self._layer_with.get(top.columns)):
            # One chunk at a time stands for the three tensors of all rows that backward holds.
            share = min(_CHUNK * top.columns * top.dtype.itemsize / top.size, 1) / 3
            text = f"chunk the loss, from torch 2.13 on. `head` is {head}, and `hidden` its input. "
            text += "Do not call it, and shift `targets` yourself if the model did:"
            yield f"{text}\n{_CHUNKED_LOSS}", self._scaled(lambda each: share if each in self._logits else 1)

    def _bfloat16(self) -> Changes:
        text, compensation = 'keep the weights in bfloat16:\nTrainer(precision="bf16-true")', 0
        for optimizer in self._optimizers:
            is_ours, call = isinstance(optimizer, FusedOptimizer), _replacement(optimizer)
            if not is_ours:
                text += f"\n{type(optimizer).__name__} would then round small updates away"
                text += f". Replace it by:\n{call})" if call else "."
            for group in optimizer.param_groups if is_ours or call else ():
                elements = sum(local_shard(each).numel() for each in group["params"] if each.requires_grad)
                size = 1 if group.get("state_dtype") is torch.int8 else 2
                compensation += (group.get("kahan_sum") is not False) * elements * size
        replaced = any(map(_replacement, self._optimizers))
        stay_wide = self._logits if self._hugging_face else ()  # their loss is in float32

        def factor(each: Allocation) -> float:
            if (each.kind == OTHER and each.operator == "_to_copy") or (replaced and _is_temporary(each)):
                return 0
            is_fixed = each in stay_wide or (each.optimizer and each.optimizer.defaults.get("state_dtype"))
            return 0.5 if each.dtype == torch.float32 and not is_fixed else 1

        if self._trainer.precision not in ("bf16-true", "16-true"):
            yield text, [*self._scaled(factor), (compensation, 0, self._trace.now + 1)]

    def _half(self, rows: int) -> Changes:
        half, window = rows // 2, self._trainer.accumulate_grad_batches
        if not half:
            return
        text = f"halve the batch:\nDataLoader(batch_size={half})"
        if betas := self._optimizers[0].defaults.get("betas"):
            text += f"\n# With beta2 = {betas[1] ** 0.5:.5g}, that may train as well as accumulating."
        if window > 1:  # else accumulating would keep gradients
            more = f"Trainer(accumulate_grad_batches={round(window * rows / half)})"
            text = f"halve the micro-batch:\nDataLoader(batch_size={half}), {more}"
        yield text, self._scaled(lambda each: half / rows if each.kind == ACTIVATIONS else 1)


def _is_temporary(each: Allocation) -> bool:
    """Of the optimizer's arithmetic. Our own optimizers make none."""
    return each.kind == OTHER and each.phase is Phase.STEPPING


def _replacement(optimizer: Optimizer) -> str | None:
    """An unclosed call that gives the same rule from this package, if it has that rule."""
    options, decays = optimizer.defaults, any(group.get("weight_decay") for group in optimizer.param_groups)
    params = "your_groups" if optimizer.param_groups[1:] else "self.parameters()"
    if options.get("maximize") or options.get("amsgrad"):
        return None
    if type(optimizer) is SGD:
        call, keys = f"LARS({params}, adapt=False", "lr momentum dampening weight_decay nesterov"
    elif type(optimizer) is AdamW or (type(optimizer) is Adam and not decays):
        call, keys = f"StableAdamW({params}, update_clipping=False", "lr betas eps weight_decay"
    else:
        return None
    return ", ".join([call, *(f"{key}={options[key]}" for key in keys.split())])
