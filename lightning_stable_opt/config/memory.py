"""The memory that `check --parameters` prints: weights, optimizer state and gradients on each device."""

import textwrap
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from lightning_stable_opt.backward.ddp import BUCKET_BYTES
from lightning_stable_opt.config.build import build_optimizer
from lightning_stable_opt.config.errors import ConfigError, first_line
from lightning_stable_opt.config.schema import Config, OptimizerConfig, RunLength
from lightning_stable_opt.optim.base import FusedOptimizer

# By Lightning's names: the dtype of weights and gradients.
PRECISIONS = {
    "32-true": torch.float32,
    "bf16-mixed": torch.float32,
    "16-mixed": torch.float32,
    "bf16-true": torch.bfloat16,
    "16-true": torch.float16,
    "64-true": torch.float64,
}
STRATEGIES = ("ddp", "fsdp2")
_LARGEST_SHARE = 0.05
_SAMPLE = 512, 512


@dataclass(frozen=True)
class Setup:
    """What stands for the model and the Trainer."""

    parameters: int
    precision: str = "32-true"
    devices: int = 1
    strategy: str = "ddp"
    largest: int | None = None  # elements of the largest tensor, or under FSDP2 of the largest unit


def describe(config: Config, setup: Setup) -> str:
    dtype = PRECISIONS[setup.precision]
    largest = setup.largest or round(_LARGEST_SHARE * setup.parameters)
    replicated = setup.devices > 1 and setup.strategy == "ddp"
    shards = 1 if replicated else setup.devices

    weights = setup.parameters * dtype.itemsize / shards
    rates = {entry.name: _state_bytes(entry.optimizer, {}, dtype) for entry in config.entries}
    rate = max(rates.values())
    state = setup.parameters * rate / shards
    kept, released = weights, largest * dtype.itemsize / shards
    if replicated:
        kept, released = 2 * weights, min(3 * max(released, BUCKET_BYTES), weights)
    rows = {
        "weights": (weights, weights),
        "state": (state, state),
        "gradients": (kept, released),
        "total": (weights + state + kept, weights + state + released),
    }

    where = f"each of {setup.devices} devices under {setup.strategy}" if setup.devices > 1 else "one device"
    gathered = ", as do the one or two units that FSDP2 has gathered" if shards > 1 else ""
    notes = [f"Activations come on top{gathered}.", f"State takes {rate:.3g} bytes a parameter."]
    for entry in config.entries:
        if rates[entry.name] != rate:
            notes.append(
                f"In entry {entry.name} it takes {rates[entry.name]:.3g}, which the table leaves out."
            )
        for group in entry.optimizer.groups:
            if (own := _state_bytes(entry.optimizer, group.arguments, dtype)) != rates[entry.name]:
                notes.append(f"In group {group.name} it takes {own:.3g}, which the table leaves out.")
    unit = "unit" if shards > 1 else "tensor"
    if setup.largest is None:
        notes.append(f"The largest {unit} is assumed to have {largest:,} elements (--largest).")
    if replicated:
        notes.append("Without release, DDP's buckets are a second copy of the gradients.")
    notes.append("Release under clipping by norm, accumulation or 16-mixed needs exact: false.")
    return "\n".join(
        [
            f"memory on {where}, for {setup.parameters:,} parameters in {setup.precision}:",
            f"  {'':<10} {'without release':>16} {'with release':>16}",
            *(f"  {name:<10} {_size(one):>16} {_size(other):>16}" for name, (one, other) in rows.items()),
            textwrap.fill(" ".join(notes), 100, initial_indent="  ", subsequent_indent="  "),
        ]
    )


def _state_bytes(config: OptimizerConfig, own: Mapping[str, object], dtype: torch.dtype) -> float:
    """For each parameter, found by stepping one matrix, so that any optimizer class can be asked."""
    weight = torch.nn.Parameter(torch.ones(_SAMPLE, dtype=dtype, device="cpu"))
    weight.grad = torch.ones_like(weight)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # One group alone is not the optimizer that will train.
        optimizer = build_optimizer(config, [{**own, "params": [weight]}], RunLength())
    if isinstance(optimizer, FusedOptimizer):
        optimizer.backend = "torch"  # which needs neither a GPU nor compiling
    try:
        optimizer.step()
    except Exception as error:  # The class may be anybody's.
        raise ConfigError(
            f"{config.where}: the size of {config.target.__name__}'s state is unknown, since it cannot step "
            f"a {dtype} matrix on the CPU: {first_line(error)}."
        ) from error
    return _bytes_in(optimizer.state[weight]) / weight.numel()


def _bytes_in(value: object) -> int:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(_bytes_in, value))
    return value.nbytes if isinstance(value, torch.Tensor) and value.ndim else 0


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.2f} {unit}"
        count /= 1000
    return f"{count:,.2f} TB"
