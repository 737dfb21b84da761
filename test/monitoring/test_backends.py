"""TensorBoard, MLflow and wandb each get a resumed run's metrics, hyperparameters and videos."""

import pytest

from support.helpers import scalars, tiny, trained
from support.toys import Reach
from support.videos import OddFrames, read_frames


def interrupt_and_resume(logger):
    """Close a run one iteration after its checkpoint, and resume it to its end."""
    settings = {
        "loggers": [logger, "csv"],
        "render": True,
        "run_name": "l'été 1",
        "checkpoint_interval": 24,
    }
    first = tiny(OddFrames(Reach), **settings)
    for _ in range(3):
        first.step()
    first.close()
    return trained(OddFrames(Reach), **settings)


def test_tensorboard_has_each_point_once_after_a_restore():
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    run = interrupt_and_resume("tensorboard")
    files = sorted(run.folder_name.glob("*/events.out.*"))
    values = [
        (e.step, v)
        for file in files
        for e in LegacyEventFileLoader(str(file)).Load()
        for v in e.summary.value
    ]
    points = [(step, v.simple_value) for step, v in values if v.tag == "train_agents_entropy"]
    assert points == scalars(run.folder_name)["train_agents_entropy"]
    settings = b"".join(v.metadata.plugin_data.content for _, v in values if "hparams" in v.tag)
    assert all(text in settings for text in (b"model_config.num_cells", b"[8]", b"Tanh", b"None"))


@pytest.mark.slow
def test_mlflow_continues_one_run():
    from mlflow import MlflowClient

    run = interrupt_and_resume("mlflow")
    client = MlflowClient(f"sqlite:///{run.folder_name / 'mlflow.db'}")
    (logged,) = client.search_runs([client.get_experiment_by_name("benchmarl").experiment_id])
    history = client.get_metric_history(logged.info.run_id, "train_agents_entropy")
    assert (
        sorted({(m.step, m.value) for m in history})
        == scalars(run.folder_name)["train_agents_entropy"]
    )
    assert logged.data.params["model_config.num_cells"] == "[8]"
    assert logged.data.params["model_config.norm_class"] == "None"
    assert len(client.list_artifacts(logged.info.run_id, "videos")) == 2
    assert logged.info.status == "FINISHED"


def test_wandb_logs_offline():
    run = interrupt_and_resume("wandb")
    files = list(run.folder_name.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2
    assert len({file.name for file in files}) == 1
    for text in (
        b"train/agents/entropy",
        b"eval/reward/episode_reward_mean",
        b"num_cells",
        b"Tanh",
    ):
        assert all(text in file.read_bytes() for file in files)
    assert read_frames(next(run.folder_name.glob("wandb/*/files/media/videos/eval/*.mp4")))
