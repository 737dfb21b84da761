"""TorchRL's loggers, adapted so that a run can move, resume and hand over a finished video."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchrl.record.loggers import CSVLogger, TensorboardLogger, WandbLogger
from torchrl.record.loggers.common import Logger as TorchRLLogger

from benchmarl.experiment.config import ExperimentConfig
from benchmarl.storage.files import write_text


class Csv(CSVLogger):
    """TorchRL's own keeps every point in memory, and every file open."""

    def log_scalar(self, name: str, value: float, step: int | None = None) -> None:
        with Path(self.experiment.log_dir, "scalars", f"{name}.csv").open("a") as file:
            file.write(f"{step},{float(value)}\n")

    def log_hparams(self, cfg: Mapping[str, Any]) -> None:
        texts = Path(self.experiment.log_dir, "texts")
        lines = "".join(f"{key}: {value}\n" for key, value in sorted(cfg.items()))
        write_text(texts / f"hparams{len(list(texts.glob('hparams*.txt')))}.txt", lines)


class Tensorboard(TensorboardLogger):
    def log_hparams(self, cfg: Mapping[str, Any]) -> None:
        from torch.utils.tensorboard.summary import hparams

        # add_hparams would open a second run beside this one.
        for summary in hparams(_flat(cfg), {}):
            self.experiment.file_writer.add_summary(summary)


class Mlflow(TorchRLLogger):
    """Has its own client, since TorchRL's uses the one active run of the process."""

    def __init__(self, exp_name: str, log_dir: Path, project: str):
        self.project = project
        super().__init__(exp_name, str(log_dir))

    def _create_experiment(self) -> Any:
        from mlflow import MlflowClient

        server = os.environ.get("MLFLOW_TRACKING_URI")
        self.mlflow = MlflowClient(server or f"sqlite:///{Path(self.log_dir, 'mlflow.db')}")
        if found := self.mlflow.get_experiment_by_name(self.project):
            project = found.experiment_id
        else:
            artifacts = None if server else Path(self.log_dir, "mlflow").as_uri()
            project = self.mlflow.create_experiment(self.project, artifacts)
        tag = _identifier(self.exp_name)
        runs = self.mlflow.search_runs([project], f"tags.benchmarl_run = '{tag}'")
        if runs:
            return runs[0]
        return self.mlflow.create_run(project, tags={"benchmarl_run": tag}, run_name=self.exp_name)

    def log_scalar(self, name: str, value: float, step: int | None = None) -> None:
        self.log_metrics({name: value}, step)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        points = [Metric(name, value, now, step or 0) for name, value in metrics.items()]
        self.mlflow.log_batch(self.experiment.info.run_id, points)

    def log_hparams(self, cfg: Mapping[str, Any]) -> None:
        from mlflow.entities import Param

        fixed = self.mlflow.get_run(self.experiment.info.run_id).data.params  # Cannot be changed.
        new = [Param(key, str(value)) for key, value in _flat(cfg).items() if key not in fixed]
        self.mlflow.log_batch(self.experiment.info.run_id, params=new)

    def log_video(self, name: str, video: Path, step: int | None = None) -> None:
        self.mlflow.log_artifact(self.experiment.info.run_id, str(video), "videos")

    def log_histogram(self, name: str, data: Any, **kwargs: Any) -> None:
        raise NotImplementedError("MLflow has no histograms.")

    def shutdown(self, timeout: float | None = None) -> None:
        self.mlflow.set_terminated(self.experiment.info.run_id)

    def __repr__(self) -> str:
        return f"Mlflow({self.exp_name})"


def make_backend(
    kind: str, *, name: str, folder: Path, task_name: str, config: ExperimentConfig
) -> TorchRLLogger:
    if kind == "csv":
        return Csv(name, str(folder))
    if kind == "tensorboard":
        return Tensorboard(name, str(folder))
    if kind == "mlflow":
        return Mlflow(name, folder, config.project_name)
    keywords = {
        "id": _identifier(name),
        "project": config.project_name,
        "group": task_name,
        "reinit": "create_new",
        **config.wandb_extra_kwargs,
    }
    return WandbLogger(name, save_dir=str(folder), log_env_packages=False, **keywords)


def _identifier(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)


def _flat(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value if isinstance(value, int | float | str) else str(value)
    return flat
