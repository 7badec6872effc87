"""The rate that Lightning's finder chooses. It only sets an attribute of the module, such as `lr`."""

from dataclasses import dataclass, replace

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.parsing import lightning_getattr, lightning_hasattr

from lightning_stable_opt._messages import inform, warn
from lightning_stable_opt.config.build import with_rate
from lightning_stable_opt.config.scheduler_classes import with_peak
from lightning_stable_opt.config.schema import ClassSchedule, Config
from lightning_stable_opt.plugin.compat import rate_finder_attributes


@dataclass(frozen=True)
class Search:
    """The attributes that a finder may set, as they were before it ran. Until then they are not ours."""

    before: dict[str, float | None]

    @classmethod
    def about_to_run(cls, trainer: Trainer, module: LightningModule) -> "Search | None":
        names = rate_finder_attributes(trainer)
        return cls({name: _rate_in(module, name) for name in names}) if names else None

    def result(self, module: LightningModule) -> float | None:
        """Also where the user has read the finder's plot and set the attribute by hand."""
        rates = (rate for name, old in self.before.items() if (rate := _rate_in(module, name)) != old)
        return next(rates, None)


def _rate_in(module: LightningModule, name: str) -> float | None:
    value = lightning_getattr(module, name) if lightning_hasattr(module, name) else None
    return float(value) if isinstance(value, int | float) else None


def at_rate(config: Config, rate: float) -> Config:
    entry, *others = config.entries
    if others:
        warn(
            f"The finder's rate of {rate:g} is not used: it tried one rate for all entries of 'optimizers', "
            f"and each has its own. Set them in {config.source}."
        )
        return config
    inform(f"Training at the finder's rate of {rate:g}. To keep it, set optimizer.lr in {config.source}.")
    schedule = entry.scheduler
    if isinstance(schedule, ClassSchedule):
        schedule = with_peak(schedule, rate)  # `max_lr` replaces `lr`.
    return config.with_entries(
        [replace(entry, optimizer=with_rate(entry.optimizer, rate), scheduler=schedule)]
    )
