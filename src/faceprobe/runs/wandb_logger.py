"""A Weights & Biases (wandb) logger that creates one wandb run for each faceprobe job.

It implements the logging methods of a Lightning logger without importing Lightning.
"""

import os
import re
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from faceprobe.errors import UserError, format_single_line
from faceprobe.storage.atomic import write_text

OFFLINE_RUNS_GLOB = "wandb/offline-run-*"
_ROW_COUNT_KEY = "trainer/row_count"
# An absolute path at the start of a value, as in `/a/b`, `key=/a/b` or `[/a/b,/c/d]`.
_ABSOLUTE_PATH_PATTERN = re.compile(r"""(?<![^\s=\[,'"])/[^\s,\]'"]+""")
# wandb would otherwise send the host name, script path, console output, git state and packages.
_PRIVATE_SETTINGS = {
    "silent": True,
    "console": "off",
    "disable_git": True,
    "host": "",
    "program": "faceprobe",
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


class WandbJobLogger:
    """Logs one job's settings, metrics, images and tables as a Weights & Biases (wandb) run.

    The jobs of one sweep share a wandb group, and a resumed job reuses its wandb run id.

    Args:
        save_dir: The job's output directory, in which wandb's files are stored.
        job_config: The job's resolved settings, which are logged as the run's config.
        job_name: The run's display name, which distinguishes the job from the others in its sweep.
        options: Arguments of `wandb.init`, such as `mode`, `project`, `entity` and `tags`.
    """

    def __init__(
        self, save_dir: str, job_config: dict[str, Any], job_name: str, **options: Any
    ) -> None:
        self.job_directory = Path(save_dir)
        self.init_options = shorten_paths({"config": job_config, "name": job_name})
        self.init_options |= {key: value for key, value in options.items() if value != []}
        self.run: Any = None  # Started on first use, in the process that logs.
        self._row_count = self._received_row_count = 0

    def get_run(self) -> Any:
        """Return this job's `wandb.Run`, starting it if it is not already active."""
        if self.run is None:
            self.run = self._start_run()
            self._received_row_count = self.run.summary.get(_ROW_COUNT_KEY, 0)
        return self.run

    def _start_run(self) -> Any:
        """Call `wandb.init` with the run id that is stored in the job's directory, or a new one."""
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        directory, mode = self.job_directory, self.init_options.get("mode", "offline")
        is_online = mode == "online"
        if mode != "disabled":  # An offline run cannot be resumed, so it is logged again.
            for earlier_run in directory.glob(OFFLINE_RUNS_GLOB):
                shutil.rmtree(earlier_run)
        id_path = directory / ".wandb-id"
        if not (id_path.exists() and id_path.read_bytes().isalnum()):
            write_text(id_path, uuid.uuid4().hex[:16])
        os.environ["WANDB_DATA_DIR"] = str(directory.absolute() / "wandb")  # For staged tables.
        settings = _PRIVATE_SETTINGS | {"x_disable_stats": not is_online}
        settings |= self.init_options.get("settings", {})
        defaults: dict[str, Any] = {
            "id": id_path.read_text(),
            "group": os.environ.get("WANDB_RUN_GROUP", directory.parent.name),
            "job_type": directory.name.partition("-")[0],
            "dir": directory.absolute(),
            "mode": mode,
            "resume": "allow" if is_online else None,
            "reinit": "create_new",  # A notebook may have a run of its own.
        }
        try:
            return wandb.init(**defaults | self.init_options | {"settings": settings})
        except wandb.Error as error:
            raise UserError(
                f"wandb could not start a run: {error}\nRun `wandb login`, or set "
                "logger.mode=offline to log to local files only."
            ) from error
        except (TypeError, ValueError) as error:
            message = f"wandb.init rejected a logger.* setting: {format_single_line(error)}"
            raise UserError(message) from error

    def log_hyperparams(self, params: Any) -> None:
        """Add the settings in `params` to the run's configuration."""
        self.get_run().config.update(shorten_paths(params), allow_val_change=True)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Log `metrics` as the next row of the wandb history, with `step` as the trainer's step.

        If any value is not a number, such as an image or a table, the values are not committed yet,
        and become part of the next numeric row.
        """
        if not all(isinstance(value, int | float) for value in metrics.values()):
            self.get_run().log(dict(metrics), commit=False)
            return
        # A resumed job logs its earlier rows again. They are counted apart from wandb's steps,
        # which a table or a callback's own `run.log` also advances.
        run, self._row_count = self.get_run(), self._row_count + 1
        if self._row_count > self._received_row_count:
            run.log({**metrics, "trainer/global_step": step, _ROW_COUNT_KEY: self._row_count})

    def log_image(self, key: str, images: list[Any]) -> None:
        """Log the image files in `images` under `key`."""
        import wandb

        self.log_metrics({key: [wandb.Image(image) for image in images]})

    def log_table(self, key: str, columns: list[Any], data: list[list[Any]]) -> None:
        """Log a `wandb.Table` named `key`, with the column names `columns` and the rows `data`."""
        import wandb

        self.log_metrics({key: wandb.Table(columns=columns, data=data, allow_mixed_types=True)})

    def finalize(self, status: str) -> None:
        """Finish the wandb run, and mark it as failed unless `status` is "success"."""
        run, self.run = self.run, None
        if run and status == "success":
            run.finish()
        elif run:
            # The signal that stopped the job may have ended wandb's process too.
            with suppress(Exception):
                run.finish(exit_code=1)


def shorten_paths(value: Any) -> Any:
    """Return the settings `value` without absolute paths, which can name a user or a machine.

    A path in the home directory starts with `~`. Any other keeps its last two components.
    """

    def shorten_path(match: re.Match[str]) -> str:
        if (path := Path(match[0])).is_relative_to(Path.home()):
            return str("~" / path.relative_to(Path.home()))
        return "/".join(["...", *path.parts[1:][-2:]])

    if isinstance(value, Mapping):
        return {key: shorten_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [shorten_paths(item) for item in value]
    return _ABSOLUTE_PATH_PATTERN.sub(shorten_path, value) if isinstance(value, str) else value
