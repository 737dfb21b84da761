"""`Logger` writes only while it is started, and rewinds its files to a checkpoint."""

import logging
from pathlib import Path

import pytest
import torch

from benchmarl.experiment import ExperimentConfig
from benchmarl.experiment.logger import Logger
from benchmarl.monitoring import csv_logger
from support.helpers import scalars


def make_logger(folder="run"):
    names = {"algorithm_name": "mappo", "environment_name": "vmas", "task_name": "balance"}
    folder, config = Path(folder).absolute(), ExperimentConfig()
    return Logger(name="logs", run_id="id", folder=folder, config=config, seed=0, **names)


def test_values_are_written_only_between_start_and_finish():
    logger = make_logger()
    logger.log({"early": 1})
    logger.log_hparams(early=1)
    logger.start()
    logger.log({"a/b": 1, "tensor": torch.tensor([2.5]), "not_a_number": torch.zeros(2)})
    logger.log({"a/b": 3})
    logger.log({"tensor": 4}, step=7)
    logger.log_hparams(lr=0.1, gamma=0.9)
    logger.finish()
    logger.log({"late": 1})
    assert scalars("run") == {"a_b": [(0, 1), (1, 3)], "tensor": [(0, 2.5), (7, 4)]}
    (hparams,) = Path("run/logs/texts").iterdir()
    assert hparams.read_text() == "gamma: 0.9\nlr: 0.1\n"


def test_values_are_in_their_files_at_once_and_few_files_stay_open(monkeypatch):
    monkeypatch.setattr(csv_logger, "MAX_OPEN_FILES", 3)
    logger = make_logger()
    logger.start()

    def count_open_files():
        return sum(path.resolve().is_relative_to(Path.cwd()) for path in Path("/dev/fd").iterdir())

    for step in range(2):
        logger.log(dict.fromkeys("abcde", 0.5), step)
    assert scalars("run") == {name: [(0, 0.5), (1, 0.5)] for name in "abcde"}
    assert count_open_files() == 3
    logger.finish()
    assert count_open_files() == 0


@pytest.mark.parametrize("folder", ["run", "branch"])
def test_starting_from_a_checkpoint_drops_everything_that_was_logged_after_it(folder):
    def log_iteration(logger, i):
        logger.log({"loss": i, f"only_in_{i}": 1})
        logger.log_seconds(100 * i, i)
        logger.log_video(b"video", i)
        logger.add_curve_point("evaluation", 100 * i, {"agents": i})
        logger.json_writer.add_evaluation(i, 100 * i, {"agents": torch.tensor([float(i)])})

    first = make_logger()
    first.start()
    log_iteration(first, 1)
    state = first.state_dict()
    log_iteration(first, 2)
    first.finish()

    resumed = make_logger(folder)
    resumed.load_state_dict(state)
    assert len(scalars("run")["loss"]) == 2
    resumed.start(Path("run/logs").absolute())
    resumed.log({"loss": 5})
    resumed.finish()
    assert scalars(folder) == {"loss": [(0, 1), (1, 5)], "only_in_1": [(0, 1)]}
    assert [path.name for path in Path(folder).rglob("*.mp4")] == ["eval_video_1.mp4"]
    assert [path.read_text() for path in Path(folder, "logs").glob("*.csv")] == ["100,1.000\n"]
    assert resumed.history["evaluation"] == {"agents": [(100, 1)]}
    assert "step_1" in (text := Path(folder, "logs.json").read_text())
    assert "step_2" not in text


def test_routine_torchrl_messages_are_hidden_only_while_a_run_writes(monkeypatch):
    torchrl = logging.getLogger("torchrl")
    monkeypatch.setattr(torchrl, "filters", [])  # Other tests may have left runs open.

    def is_shown(message):
        return bool(torchrl.filter(logging.makeLogRecord({"msg": message})))

    routine = "Initialized LazyTensorStorage with torch.Size([5]) shape"
    first, second = make_logger("first"), make_logger("second")
    assert is_shown(routine)
    first.start()
    second.start()
    first.finish()
    assert not is_shown(routine)
    assert is_shown("Something went wrong")
    second.finish()
    assert is_shown(routine)
