"""Which fields of `ExperimentConfig` identify a run, and which may change when it is resumed.

The names stand here, and not on the fields, because reports read them without importing torch.
"""

_BUDGET_FIELDS = ("max_n_iters", "max_n_frames")
_LOCATION_FIELDS = ("save_folder", "run_name", "restore_file", "restore_map_location", "resume")
_LOGGING_FIELDS = (
    "loggers",
    "project_name",
    "wandb_extra_kwargs",
    "create_json",
    "render",
    "log_interval",
    "record_to",
    "record_episodes",
    "record_fraction",
    "health",
    "health.enabled",
    "health.ignore",
    "health.page",
    "health.stop_on_nan",
)
_CHECKPOINT_FIELDS = (
    "checkpoint_interval",
    "checkpoint_seconds",
    "checkpoint_at_end",
    "keep_checkpoints_num",
    "exclude_buffer_from_checkpoint",
)
_TUNING_FIELDS = ("trials", "seeds", "frames", "algorithm", "tasks", "started_from", "overrides")
_SERVER_FIELDS = (
    "host",
    "port",
    "require_token",
    "episode_timeout",
    "max_open_episodes",
    "max_request_bytes",
    "max_backlog",
)
# `device` is the default of each of these.
DEVICE_FIELDS = ("sampling_device", "train_device", "buffer_device")
# These leave the method as it is, and a sweep that moves to another machine has to continue.
MACHINE_FIELDS = (
    "device",
    *DEVICE_FIELDS,
    "parallel_collection",
    "compile",
    "num_threads",
)
# These leave training as it is, but they change the scores that a report compares.
_EVALUATION_FIELDS = (
    "evaluation",
    "evaluation_interval",
    "evaluation_episodes",
    "evaluation_deterministic_actions",
    "evaluation_static",
    "evaluation_task_overrides",
    "evaluation_metrics",
    "evaluation_opponents",
)

# Two runs that differ only in these settings count as the same run in a sweep and in a report.
NOT_IDENTIFYING = frozenset(
    f"experiment.{name}"
    for name in (
        *_BUDGET_FIELDS,
        *_LOCATION_FIELDS,
        *_LOGGING_FIELDS,
        *_CHECKPOINT_FIELDS,
        *MACHINE_FIELDS,
        *(f"tuning.{name}" for name in _TUNING_FIELDS),
        *(f"external.{name}" for name in _SERVER_FIELDS),
    )
)
_RUNTIME_ONLY = NOT_IDENTIFYING | {f"experiment.{name}" for name in _EVALUATION_FIELDS}


def is_runtime_only(name: str) -> bool:
    """Return whether a setting, such as `experiment.loggers`, may change when a run resumes."""
    return name in _RUNTIME_ONLY
