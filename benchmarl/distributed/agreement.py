"""`Agreement` keeps the ranks one run: with one config, one folder, and the same weights."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torchrl.envs import EnvBase, VecNorm, VecNormV2

from benchmarl.collective import Collective
from benchmarl.configuration.experiment import ExperimentConfig
from benchmarl.configuration.field_roles import is_runtime_only
from benchmarl.environments import ExternalClass
from benchmarl.errors import ConfigError, RankError
from benchmarl.rng import RandomStream
from benchmarl.run_spec import RunSpec
from benchmarl.saved_runs import config_io
from benchmarl.saved_runs.lineage import Checkpoint, Lineage
from benchmarl.saved_runs.run_location import RunLocation
from benchmarl.storage.run_folder import RunFolder
from benchmarl.training.learner import Learner

# The weights are also compared before each checkpoint, and at the end.
ITERATIONS_BETWEEN_COMPARISONS = 16
_LOCATING_FIELDS = ("save_folder", "run_name", "restore_file")


class Agreement:
    """Compares the ranks. All of them call each method, and all raise the same error."""

    def __init__(self, collective: Collective):
        self.collective = collective

    def find_location(
        self, spec: RunSpec, lineage: Lineage, config: ExperimentConfig, stem: str
    ) -> tuple[RunLocation, Checkpoint]:
        """Check the settings, and return what `Lineage.find_location` gives on rank 0."""
        self._check_settings(spec)
        values = (getattr(config, name) for name in _LOCATING_FIELDS)
        first = self.collective.gather_values([each and str(each) for each in values])[0]
        config = copy.copy(config)
        vars(config).update(zip(_LOCATING_FIELDS, first, strict=True))
        location, checkpoint = lineage.find_location(config, stem)

        # Each rank has drawn another name for a new run.
        own = location.name, location.run_id, location.folder.path, location.path
        locations = self.collective.gather_values(own)
        location.name, location.run_id, folder, source = locations[0]
        location.folder = RunFolder(folder)
        for rank, (*_, other) in enumerate(locations):
            if other != source:
                raise ConfigError(
                    f"Rank 0 starts from {source or 'no checkpoint'}, but rank {rank} from "
                    f"{other or 'no checkpoint'}. Keep the run folder on a file system that all "
                    "machines have, under the same path."
                )
        return location, checkpoint

    def check_run(
        self,
        env: EnvBase,
        learners: Mapping[str, Learner],
        live_envs: int,
        platform: Mapping[str, Any],
    ) -> None:
        """Raise `ConfigError` unless the built run can be divided, and all ranks round alike."""
        first, *others = self.collective.gather_values(dict(platform))
        for rank, other in enumerate(others, start=1):
            _require_same({name: (value, other[name]) for name, value in first.items()}, rank)
        for module in env.modules():
            if isinstance(module, VecNorm | VecNormV2):
                raise ConfigError(
                    f"The task's {type(module).__name__} would keep other statistics on each rank. "
                    "Use experiment.normalize_observations or experiment.normalize_rewards instead."
                )
        self._require_divisible("The simulator's share of the environments", live_envs)
        for group, learner in learners.items():
            algorithm, config = learner.algorithm, learner.algorithm.experiment_config
            if not config.episodes.enabled and learner.buffer.batch_size % self.collective.size:
                name = "on_policy_minibatch" if algorithm.on_policy else "off_policy_train_batch"
                sequences, size = algorithm.get_sequences(group), getattr(config, f"{name}_size")
                unit = 1 if sequences is None else sequences.length
                self._require_divisible(f"experiment.{name}_size", size, unit)

    def is_comparison_due(self, n_iterations: int) -> bool:
        """Return whether to call `compare_replicas` after this many iterations."""
        return n_iterations % ITERATIONS_BETWEEN_COMPARISONS == 1

    def compare_replicas(self, learners: Mapping[str, Learner], stream: RandomStream) -> None:
        """Raise `RankError` if the weights differ, or the `stream` that draws the minibatches."""
        tensors: dict[str, Any] = {}
        for group, learner in learners.items():
            for module in (learner.loss, learner.extensions.modules, *learner.batches.normalizers):
                owner = f"the {type(module).__name__} of {group}"
                tensors |= {f"{key} of {owner}": x for key, x in module.state_dict().items()}
        tensors["the random state of training"] = stream.state_dict()["torch_cpu"]
        digests = {name: _digest(x) for name, x in tensors.items() if isinstance(x, torch.Tensor)}
        first, *others = self.collective.gather_values(digests)
        for rank, other in enumerate(others, start=1):
            if differing := [name for name in first | other if first.get(name) != other.get(name)]:
                raise RankError(
                    f"Ranks 0 and {rank} have drifted apart, in {differing[0]}. The checkpoints "
                    "are from before that. Look for a callback that acts on one rank's clock or "
                    "environments, or a model that learns while it acts, as batch norm does."
                )

    def _check_settings(self, spec: RunSpec) -> None:
        first, *others = self.collective.gather_values(config_io.serialize_configs(spec))
        for rank, other in enumerate(others, start=1):
            changes = config_io.diff_configs(first, other).items()
            _require_same({name: pair for name, pair in changes if not is_runtime_only(name)}, rank)
        config = spec.config
        if isinstance(spec.task, ExternalClass):
            raise ConfigError(
                "The task external/own has no environments that ranks can divide, since clients "
                "play its episodes. Train it without torchrun."
            )
        name = f"experiment.{'on' if spec.on_policy else 'off'}_policy_n_envs_per_worker"
        if not config.offline_data:  # Otherwise only some of them are simulated.
            self._require_divisible(name, config.n_envs_per_worker(spec.on_policy))
        if config.collect_with_grad:
            raise ConfigError(
                "experiment.collect_with_grad keeps a batch's autograd graph, which cannot be sent "
                "to another rank. Train this run without torchrun."
            )
        devices = config.sampling_device, config.train_device
        if any(each.startswith("cuda") for each in devices) and torch.cuda.device_count() > 1:
            raise ConfigError(
                "Each rank must see only its own GPU, but this one sees several. "
                "Give torchrun --virtual-local-rank, and set the devices to cuda."
            )

    def _require_divisible(self, name: str, value: int, unit: int = 1) -> None:
        """Raise `ConfigError` unless `value` divides evenly, in sequences of `unit` frames."""
        n_ranks, n_units = self.collective.size, -(-value // unit)
        if n_units % n_ranks:
            below = n_units // n_ranks * n_ranks * unit
            nearest = " or ".join(str(each) for each in (below, below + n_ranks * unit) if each)
            sequences = f" (in sequences of {unit} steps)" if unit > 1 else ""
            raise ConfigError(
                f"{name} is {value}{sequences}, which cannot be divided among {n_ranks} ranks. "
                f"Use {nearest}."
            )


def _require_same(pairs: Mapping[str, tuple[Any, Any]], rank: int) -> None:
    """Raise `ConfigError` if a setting has another value on rank 0 than on `rank`."""
    for name, (first, other) in pairs.items():
        if first != other:
            raise ConfigError(
                f"{name} is {first} on rank 0, but {other} on rank {rank}. The processes of "
                "torchrun train one run together, so they need the same settings, libraries and "
                "kind of processor. For several seeds, use `benchmarl sweep`."
            )


def _digest(tensor: torch.Tensor) -> str:
    data = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
    return hashlib.sha256(data.view(torch.uint8).numpy().data).hexdigest()[:16]
