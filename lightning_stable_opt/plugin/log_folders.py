"""Files beside the logs, for what a logger's numbers cannot hold."""

import os
from contextlib import suppress

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer

from lightning_stable_opt._messages import warn


class LogFolders:
    """Each logger's folder for this run, or else where Lightning puts its checkpoints. All ranks make it."""

    def __init__(self, trainer: Trainer) -> None:
        folders = [
            each.log_dir
            or os.path.join(each.save_dir or trainer.default_root_dir, str(each.name), str(each.version))
            for each in trainer.loggers
            if trainer.is_global_zero and not trainer.fast_dev_run  # type: ignore[attr-defined]
        ]
        self.paths = trainer.strategy.broadcast(list(dict.fromkeys(map(str, folders))))

    def write(self, name: str, text: str, mode: str) -> None:
        for folder in self.paths:
            try:
                files = get_filesystem(folder)
                files.makedirs(folder, exist_ok=True)
                with files.open(f"{folder}/{name}", mode, encoding="utf-8") as file:
                    file.write(text)
            except OSError as error:  # no reason to end the run
                warn(f"Cannot write {name} in {folder}: {error}", on_any_rank=True)

    def remove(self, name: str) -> None:
        for folder in self.paths:
            with suppress(OSError):
                get_filesystem(folder).rm_file(f"{folder}/{name}")
