"""Changes that would lower the peak. Each one's saving comes from replaying the trace as it would be."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from lightning_stable_opt.kernels.spec import COMPENSATION, SCALED
from lightning_stable_opt.optim.base import FusedOptimizer
from lightning_stable_opt.optim.parameters import parameters_in, plain_name
from lightning_stable_opt.optim.state import SMALLEST
from lightning_stable_opt.plugin.memory.trace import ACTIVATIONS, GRADIENTS, OTHER, Allocation, Span, Trace
from lightning_stable_opt.plugin.release.compressed import STEP_BUNDLE
from lightning_stable_opt.plugin.release.forecast import Forecast
from lightning_stable_opt.plugin.timeline import Phase
from lightning_stable_opt.torch_private import local_shard

_WORTHWHILE = 0.03  # of the peak
_CODE_BYTES = 1 + 4 / SCALED  # for an element in 8 bits, with its share of a scale
_CHUNK = 128  # rows of logits
_LOOKUP = "embedding_dense_backward"
_CHECKPOINTING = """import functools, torch.utils.checkpoint as checkpoint
for block in self.get_submodule("{}"):
    block.forward = functools.partial(checkpoint.checkpoint, block.forward, use_reentrant=False)"""
_CHUNKED_LOSS = f"""options = torch.nn.LinearCrossEntropyOptions(
    batch_chunk_size={_CHUNK}, chunking_method=None, acc_policy="compact")
loss = torch.nn.functional.linear_cross_entropy(
    hidden.flatten(0, -2), head.weight, targets.flatten(), linear_bias=head.bias, options=options)"""


class Step(NamedTuple):
    """What was measured, and the settings that it ran with."""

    trainer: Trainer
    trace: Trace
    optimizers: list[Optimizer]  # the parts, in place of a combined one
    batch_size: int
    forecasts: list[Forecast]  # for the settings of `GradientRelease` that are left to try


Changes = Iterator[tuple[str, Iterable[Span]]]  # what to do, and all of the step's memory once that is done


def mib(size: float) -> str:
    return f"{size / 2**20:,.{0 if size >= 2**24 else 2}f} MiB"


def advise(step: Step, peak: int, within_reach: int) -> tuple[str, ...]:
    """`within_reach` is the part of the peak that gradients and the optimizer's state take."""

    def savings(*sources: Callable[[Step], Changes]) -> list[tuple[float, str]]:
        changes = (change for source in sources for change in source(step))
        saved = ((peak - step.trace.bytes_over_time(spans).max(), text) for text, spans in changes)
        return [(size, text) for size, text in saved if size > _WORTHWHILE * peak]

    ours = savings(_release)
    if len(ours) == 2 and ours[1][0] - ours[0][0] <= _WORTHWHILE * peak:
        del ours[1]  # the exact setting does as well
    ours += savings(_smaller_state)
    found = sorted(ours + savings(_checkpointing, _chunked_loss, _bfloat16, _half_batch), reverse=True)
    advice = [f"Save about {mib(size)}: {text}" for size, text in found]
    if not ours:
        share = f"gradients and optimizer state are {within_reach / max(peak, 1):.0%} of the peak"
        advice += [
            f"This package cannot help here: {share}, and no setting of its own saves {_WORTHWHILE:.0%}."
        ]
    return tuple(advice)


def _scaled(step: Step, factor: Callable[[Allocation], float]) -> list[Span]:
    return [each.span(factor(each)) for each in step.trace.allocations]


def _is_temporary(each: Allocation) -> bool:
    """Of the optimizer's arithmetic. Our own optimizers make none."""
    return each.kind == OTHER and each.phase is Phase.STEPPING


def _release(step: Step) -> Changes:
    trace = step.trace
    gradients = [each for each in trace.allocations if each.kind == GRADIENTS]
    largest = max((each.size for each in gradients), default=1)
    total = trace.bytes_over_time(each.span() for each in gradients)[-1]
    temporaries = trace.bytes_over_time(each.span() for each in filter(_is_temporary, trace.allocations))
    in_step = 1 + min(temporaries.max() / largest, 2)  # a gradient, and the copies that stepping it takes

    def spans(each: Allocation, mode: str) -> Iterator[Span]:
        if each.kind != GRADIENTS:
            yield each.span(mode == "ordinary" or not _is_temporary(each))
        elif each.arrived is None:  # a part of a sum; a tied embedding's goes straight into the head's
            yield each.span(each.operator != _LOOKUP)
        elif each.start:  # the last step's gradients are freed before the forward in any mode
            yield each.size * all(part.operator != _LOOKUP for part in each.sources), each.start, each.arrived
            kept = {"ordinary": 1, "compressed": _CODE_BYTES / each.dtype.itemsize, "released": 0}[mode]
            yield each.size * kept, each.arrived, each.end
            yield each.size * in_step * (mode == "released"), each.arrived, each.arrived + 1

    for exact, mode in step.forecasts:
        how = "with the same weights" if exact else "which trains about as well, though not bit for bit"
        line = f"Trainer(callbacks=[GradientRelease({'' if exact else 'exact=False'})])"
        text = f"hold fewer gradients, {how}:\n{line}"
        in_bundle = max(largest, min(total, STEP_BUNDLE)) + largest * (in_step - 1)
        decoded = in_bundle * (mode == "compressed"), trace.now, trace.now + 1
        yield text, [decoded, *(span for each in trace.allocations for span in spans(each, mode))]


def _replacement(optimizer: Optimizer) -> str | None:
    """An unclosed call that gives the same rule from this package, if it has that rule."""
    options, decays = optimizer.defaults, any(group.get("weight_decay") for group in optimizer.param_groups)
    if options.get("maximize") or options.get("amsgrad"):
        return None
    if type(optimizer) is SGD:
        call, keys = "LARS(self.parameters(), adapt=False", "lr momentum dampening weight_decay nesterov"
    elif type(optimizer) is AdamW or (type(optimizer) is Adam and not decays):
        call, keys = "StableAdamW(self.parameters(), update_clipping=False", "lr betas eps weight_decay"
    else:
        return None
    return ", ".join([call, *(f"{key}={options[key]}" for key in keys.split())])


def _has_codes(group: dict[str, object]) -> bool:
    return "int8" in str(group.get("state_dtype"))


def _smaller_state(step: Step) -> Changes:
    for optimizer in step.optimizers:
        yield from _smaller_state_of(optimizer, step)


def _smaller_state_of(optimizer: Optimizer, step: Step) -> Changes:
    def in_8_bits(each: Allocation) -> float:
        if each.optimizer is optimizer and each.size >= SMALLEST * each.dtype.itemsize:
            return _CODE_BYTES / each.dtype.itemsize
        return not _is_temporary(each)

    name = type(optimizer).__name__
    if isinstance(optimizer, FusedOptimizer):
        if not any(map(_has_codes, optimizer.param_groups)):
            yield (
                f"keep the state in 8 bits. Pass to {name}:\nstate_dtype=torch.int8",
                _scaled(step, in_8_bits),
            )
        spans = _scaled(
            step, lambda each: each.optimizer is not optimizer or each.operator != COMPENSATION.key
        )
        yield f"round stochastically in place of Kahan's sum. Pass to {name}:\nkahan_sum=False", spans
    elif (call := _replacement(optimizer)) and any(
        each.optimizer is optimizer for each in step.trace.allocations
    ):
        call += ", kahan_sum=False" * any(each.element_size() == 2 for each in parameters_in(optimizer))
        text = f"keep the state in 8 bits. Replace {name}, with the same groups, by:"
        yield f"{text}\n{call}, state_dtype=torch.int8)", _scaled(step, in_8_bits)


def stacks_in(module: nn.Module, name: str = "") -> Iterator[str]:
    """The names of the outermost lists of like blocks, such as a transformer's layers."""
    children = list(module.children())
    is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len(children) > 1
    if is_list and len(set(map(type, children))) == 1 and list(children[0].children()):
        yield plain_name(name)
    else:
        for key, child in module.named_children():
            yield from stacks_in(child, f"{name}.{key}".lstrip("."))


def block_of(module: str, stacks: Iterable[str]) -> tuple[str, str] | None:
    """The stack that a module lies in, and its block's key there."""
    stack = next((each for each in stacks if module.startswith(f"{each}.")), None)
    return None if stack is None else (stack, module.removeprefix(f"{stack}.").partition(".")[0])


def _hugging_face_models(step: Step) -> list[str]:
    modules = step.trainer.lightning_module.named_modules()
    return [plain_name(name) for name, each in modules if getattr(each, "supports_gradient_checkpointing", 0)]


def _checkpointing(step: Step) -> Changes:
    trace, stacks = step.trace, list(stacks_in(step.trainer.lightning_module))
    activations = (each for each in trace.allocations if each.kind == ACTIVATIONS)
    runs = groupby(activations, lambda each: block_of(each.module, stacks))
    calls = [(block[0], list(made)) for block, made in runs if block]
    # A block that runs in backward is checkpointed already.
    done = {stack for stack, made in calls if made[-1].phase is Phase.BACKWARD}
    changed: dict[Allocation, list[Span]] = {}
    lines: dict[str, str] = {}
    for stack, (*inner, output) in calls:
        saved = [
            each for each in inner if each.end > trace.now or trace.phases[each.end] is not Phase.FORWARD
        ]
        if saved and stack not in done:
            left, again = output.start + 1, min(each.end for each in saved) - 1
            changed |= {each: [(each.size, each.start, left), (each.size, again, each.end)] for each in saved}
            changed[output] = [(output.size, output.start, max(again, output.end))]
            lines[stack] = _CHECKPOINTING.format(stack)
    for owner in reversed(_hugging_face_models(step)):
        line = f'self.get_submodule("{owner}").gradient_checkpointing_enable({{"use_reentrant": False}})'
        lines |= {stack: line for stack in lines if stack.startswith(f"{owner}.")}
    text = (
        f"checkpoint each block in {', '.join(lines)}. It then runs twice, batch norm too. End __init__ with:"
    )
    spans = (span for each in trace.allocations for span in changed.get(each, [each.span()]))
    yield "\n".join([text, *dict.fromkeys(lines.values())]), spans


def _logits(step: Step) -> list[Allocation]:
    """The largest result of a log-softmax, and then the other activations of about its shape."""
    activations = [each for each in step.trace.allocations if each.kind == ACTIVATIONS]
    softmaxes = sorted(
        (each for each in activations if each.operator == "_log_softmax"), key=lambda x: -x.size
    )
    return [
        each
        for top in softmaxes[:1]
        for each in [top, *activations]
        if each.columns == top.columns and 4 * each.size > top.size
    ]


def _chunked_loss(step: Step) -> Changes:
    logits = dict.fromkeys(_logits(step))
    if not logits or any(each.operator == "_log_softmax" and each.phase is Phase.BACKWARD for each in logits):
        return  # one that is computed again in backward is chunked already
    top, modules = next(iter(logits)), step.trainer.lightning_module.named_modules()
    heads = [plain_name(name) for name, each in modules if getattr(each, "out_features", 0) == top.columns]
    share = min(_CHUNK * top.columns * top.dtype.itemsize / top.size, 1)
    for head in heads[-1:]:
        text = f"chunk the loss, with torch 2.13 or later. With {head} as `head`, and its input as `hidden`:"
        # One chunk at a time stands for the three tensors of all rows that backward holds.
        yield f"{text}\n{_CHUNKED_LOSS}", _scaled(step, lambda each: share / 3 if each in logits else 1)


def _bfloat16(step: Step) -> Changes:
    if step.trainer.precision in ("bf16-true", "16-true"):
        return
    text, compensation = 'keep the weights in bfloat16:\nTrainer(precision="bf16-true")', 0
    for optimizer in step.optimizers:
        is_ours, call = isinstance(optimizer, FusedOptimizer), _replacement(optimizer)
        if not is_ours:
            text += f"\n{type(optimizer).__name__} would then round small updates away"
            text += f". Replace it by:\n{call})" if call else "."
        for group in optimizer.param_groups if is_ours or call else ():
            wide = sum(
                local_shard(p).numel() for p in group["params"] if p.requires_grad and p.element_size() > 2
            )
            compensation += (group.get("kahan_sum") is not False) * wide * (1 if _has_codes(group) else 2)
    stay_wide = set(_logits(step) if _hugging_face_models(step) else ())  # their loss is in float32
    replaced = any(map(_replacement, step.optimizers))

    def factor(each: Allocation) -> float:
        if (each.kind == OTHER and each.operator == "_to_copy") or (replaced and _is_temporary(each)):
            return 0
        is_fixed = each in stay_wide or (each.optimizer and each.optimizer.defaults.get("state_dtype"))
        return 0.5 if each.dtype == torch.float32 and not is_fixed else 1

    yield text, [*_scaled(step, factor), (compensation, 0, step.trace.now + 1)]


def _half_batch(step: Step) -> Changes:
    if not (size := step.batch_size // 2):
        return
    text = f"halve the batch, and take the square root of Adam's beta2:\nDataLoader(batch_size={size})"
    if (window := step.trainer.accumulate_grad_batches) > 1:  # else accumulating would cost the gradients
        more = f"Trainer(accumulate_grad_batches={round(window * step.batch_size / size)})"
        text = f"halve the micro-batch:\nDataLoader(batch_size={size}), {more}"
    yield text, _scaled(step, lambda each: size / step.batch_size if each.kind == ACTIVATIONS else 1)
