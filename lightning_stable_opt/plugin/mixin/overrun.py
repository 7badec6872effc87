"""`OneCycleLR` raises an error once it is stepped past its end, which may be days into a run."""

from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import OneCycleLR

from lightning_stable_opt._messages import warn
from lightning_stable_opt.config import ConfigError
from lightning_stable_opt.config.schema import ClassSchedule, Config
from lightning_stable_opt.plugin.mixin import assembly
from lightning_stable_opt.plugin.mixin.run_length import Start, describe_run


def check(trainer: Trainer, config: Config, start: Start, resumes: bool) -> None:
    """A length that the file states only gets a warning, since a callback may stop the run in time."""
    for entry, part in zip(config.entries, assembly.parts_of(trainer.optimizers), strict=False):
        schedule, scheduler = entry.scheduler, assembly.scheduler_of(trainer, part)
        if scheduler is None or not isinstance(schedule, ClassSchedule):
            continue
        if not (schedule.needs_length or trainer.lightning_module.automatic_optimization):
            continue  # Only the module knows how often it will step this one.
        for cycle, begins, length in _cycles(schedule, scheduler.state_dict()):
            run = describe_run(trainer, config, start, has_data=True)
            needed = (run.scheduler_steps(schedule.interval, schedule.frequency) or 0) - begins
            if needed <= length:
                continue
            message = (
                f"{cycle.where}: {cycle.target.__name__} fails once it is past its {length} steps, and this "
                f"Trainer would take it to {needed}. Shorten the run, or set 'total_steps: {needed}' and "
                f"'interval: {schedule.interval}'{', with restart_override: true' if resumes else ''}."
            )
            if resumes and cycle.needs_length:
                raise ConfigError(message)
            warn(message)


def _cycles(schedule: ClassSchedule, state: dict) -> list[tuple[ClassSchedule, int, int]]:
    """Each `OneCycleLR` that runs until the end, with the step at which it begins, and its length."""
    if issubclass(schedule.target, OneCycleLR):
        return [(schedule, 0, state["total_steps"])] if "total_steps" in state else []
    children, offset = list(zip(schedule.children, state.get("_schedulers", ()), strict=False)), 0
    if isinstance(milestones := schedule.arguments.get("milestones"), list) and milestones:
        children, offset = children[-1:], milestones[-1]
    return [(cycle, offset + begins, length) for each in children for cycle, begins, length in _cycles(*each)]
