"""Files beside the logs, for what a logger's numbers cannot say."""

import os
from contextlib import suppress

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer

from lightning_stable_opt._messages import warn


def log_folders(trainer: Trainer) -> list[str]:
    """Each logger's folder for this run, or else where Lightning puts its checkpoints. Call on all ranks."""
    folders = [
        logger.log_dir
        or os.path.join(logger.save_dir or trainer.default_root_dir, str(logger.name), str(logger.version))
        for logger in trainer.loggers
        if trainer.is_global_zero and not trainer.fast_dev_run  # type: ignore[attr-defined]
    ]
    return trainer.strategy.broadcast(list(dict.fromkeys(map(str, folders))))


def write_beside_logs(folders: list[str], name: str, text: str, mode: str) -> None:
    for folder in folders:
        try:
            files = get_filesystem(folder)
            files.makedirs(folder, exist_ok=True)
            with files.open(f"{folder}/{name}", mode, encoding="utf-8") as file:
                file.write(text)
        except OSError as error:  # not worth the run
            warn(f"Cannot write {name} in {folder}: {error}", on_any_rank=True)


def remove_beside_logs(folders: list[str], name: str) -> None:
    for folder in folders:
        with suppress(OSError):  # mostly there is none
            get_filesystem(folder).rm_file(f"{folder}/{name}")
