"""The report of `benchmarl check`: what a task looks like, and how it runs under random actions."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import Composite, TensorSpec, Unbounded

from benchmarl.algorithms.components.exploration import RandomActions
from benchmarl.compilation.api import Compiler
from benchmarl.configuration.experiment import ExperimentConfig, check_device
from benchmarl.environments import TaskClass, VmasClass
from benchmarl.environments.builder import EnvBuilder
from benchmarl.environments.checks import check_task
from benchmarl.environments.vector.probe import find_invalid_observations
from benchmarl.environments.vector.task import VectorEnvTask
from benchmarl.errors import BenchmarlError, DivergedError
from benchmarl.evaluation.trial_run import try_training
from benchmarl.formatting import format_count, format_returns
from benchmarl.models import model_config_registry
from benchmarl.policies.action_types import DISCRETE, FACTORED, get_action_type, list_algorithms_for
from benchmarl.rng import RandomStream
from benchmarl.rollout.collector import Collector
from benchmarl.rollout.episode_metrics import get_group_reward
from benchmarl.rollout.non_finite import explain_batch
from benchmarl.tensordict_utils import flatten_tensors, get_tensors

STEPS_PER_BATCH = 20
# Random play continues until each environment has finished an episode, but no longer than this.
MAX_SECONDS = 20
# Observations are compared with their declared spaces for this many steps.
OBSERVATION_CHECK_STEPS = 200
_MAX_AGENTS_LISTED = 4


@dataclasses.dataclass
class TaskReport:
    """What `inspect_task` found out.

    Attributes:
        lines: The text of each line of the report, by its label.
        faults: The problems that the task's author should fix.
    """

    lines: dict[str, str] = dataclasses.field(default_factory=dict)
    faults: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"{label + ':':<16} {text}" for label, text in self.lines.items()]
        return "\n".join([*lines, *(f"{'Fault:':<16} {fault}" for fault in self.faults)])


def inspect_task(
    task: TaskClass, config: ExperimentConfig, run: Mapping[str, Any] | None = None
) -> TaskReport:
    """Build a task, play it with random actions, and report what it supports.

    The report has the groups' observations and actions, the algorithms and models that fit, the
    speed, the return of random play, and whether collection can be compiled and restored exactly.
    With `run`, the arguments of an `Experiment`, it also says which parts of training are compiled.
    """
    task.check_simulator()
    supported = {True: task.supports_continuous_actions(), False: task.supports_discrete_actions()}
    order = [config.prefer_continuous_actions, not config.prefer_continuous_actions]
    variants = [_TaskVariant.build(task, config, each) for each in order if supported[each]]
    preferred, n_envs = variants[0], config.on_policy_n_envs_per_worker

    report = TaskReport()
    lines = report.lines
    lines["Task"] = f"{task.env_name()}/{task.name.lower()}, up to {preferred.max_steps:,} steps"
    for group in preferred.group_map:
        lines[f"Group {group}"] = _describe_group(group, variants)
    lines["State"] = "none" if preferred.state is None else _describe_specs(preferred.state, 0)
    lines["Algorithms"] = " ".join(_list_algorithms(variants))
    lines["Models"] = " ".join(_list_models(preferred)) or (
        "none with its defaults. Try task.flatten=true, or for small images model.cnn_kernel_sizes"
    )
    if not _add_reset_findings(report, preferred):
        return report
    try:
        lines |= _measure_random_play(preferred, n_envs)
        lines |= _try_compiling(preferred, n_envs)
        lines["Exact restore"] = _try_restoring(preferred, n_envs)
        if run is not None:
            lines["Training"] = f"\n{'':<17}".join(try_training(run))
    except DivergedError as error:
        report.faults.append(str(error))
    if isinstance(task, VectorEnvTask) and task.is_unbatched:
        continuous = preferred.builder.continuous_actions
        report.faults += find_invalid_observations(
            task.make_adapter(continuous), task.probe(continuous), OBSERVATION_CHECK_STEPS
        )
    return report


def _add_reset_findings(report: TaskReport, variant: _TaskVariant) -> bool:
    """Report on a VMAS scenario's single resets. Return whether the task can be played."""
    if not isinstance(variant.builder.task, VmasClass):
        return True
    from benchmarl.environments.reset_check import check_resets

    if (findings := check_resets(variant.builder)) is None:
        return True
    text = "faulty" if findings.faults else "each leaves the other environments alone"
    if findings.faults and not findings.is_used:
        text += ", which matters only once the scenario defines done()"
    report.lines["Single resets"] = text
    report.faults += findings.faults
    return not (findings.raises and findings.is_used)


@dataclasses.dataclass
class _TaskVariant:
    """The specs of a task when it is built with continuous actions, or with discrete ones."""

    builder: EnvBuilder
    group_map: dict[str, list[str]]
    observations: Composite
    actions: dict[str, TensorSpec]
    choices: dict[str, list[int]]
    state: Composite | None
    masked_groups: list[str]
    max_steps: int

    @classmethod
    def build(cls, task: TaskClass, config: ExperimentConfig, continuous: bool) -> _TaskVariant:
        device = config.get_devices()["sampling_device"]
        check_device("experiment.device" if config.device else "experiment.sampling_device", device)
        builder = EnvBuilder(task, continuous, device, 0, config.parallel_collection)
        with builder.sample() as env:
            check_task(task, env, continuous_actions=continuous)
            group_map = task.group_map(env)
            return cls(
                builder,
                group_map,
                task.observation_spec(env),
                {group: task.action_spec(env)[group, "action"] for group in group_map},
                task.action_choices(env),
                task.state_spec(env),
                list(task.action_mask_spec(env) or ()),
                task.max_steps(env),
            )

    def get_action_type(self, group: str) -> str:
        return get_action_type(self.actions[group], self.choices.get(group))

    def describe_actions(self, group: str) -> str:
        spec, choices = self.actions[group], self.choices.get(group, [])
        kind, parts = self.get_action_type(group), []
        if kind == DISCRETE:
            parts.append(f"discrete, {spec.space.n}")
        if kind == FACTORED:
            parts.append(f"choices of {choices}")
        if kind != DISCRETE and spec.shape[-1] > len(choices):
            parts.append(f"continuous [{spec.shape[-1] - len(choices)}]")
        text = " and ".join(parts)
        return f"{text}, masked" if group in self.masked_groups else text


def _describe_group(group: str, variants: list[_TaskVariant]) -> str:
    agents = variants[0].group_map[group]
    names = ", ".join(agents[:_MAX_AGENTS_LISTED])
    if len(agents) > _MAX_AGENTS_LISTED:
        names += ", ..."
    actions = dict.fromkeys(variant.describe_actions(group) for variant in variants)
    return (
        f"{format_count(len(agents), 'agent')}: {names}\n"
        f"{'  observes':<16} {_describe_specs(variants[0].observations[group], 1)}\n"
        f"{'  acts':<16} {' or '.join(actions)}"
    )


def _describe_specs(specs: Composite, skipped_dims: int) -> str:
    """List the name, shape and dtype of each spec, without its first `skipped_dims` dimensions."""
    descriptions = []
    for key, spec in specs.items(True, True):
        name = ".".join(key[1:]) if isinstance(key, tuple) else key
        dtype = str(spec.dtype).removeprefix("torch.")
        descriptions.append(f"{name} {list(spec.shape[skipped_dims:])} {dtype}")
    return ", ".join(descriptions)


def _list_algorithms(variants: list[_TaskVariant]) -> list[str]:
    """Return the algorithms that can choose every group's actions in at least one variant."""
    names = []
    for variant in variants:
        names += list_algorithms_for(
            {variant.get_action_type(group) for group in variant.group_map}
        )
    return list(dict.fromkeys(names))


def _list_models(variant: _TaskVariant) -> Iterator[str]:
    """Yield the models that can be built as the actor of every group, with their defaults."""
    for name, config_class in model_config_registry.items():
        with contextlib.suppress(BenchmarlError, ValueError, TypeError):
            for group, agents in variant.group_map.items():
                outputs = Composite({group: Composite(output=Unbounded(1)).expand(len(agents))})
                config_class().get_model(
                    input_spec=Composite({group: variant.observations[group].clone()}).to("cpu"),
                    output_spec=outputs,
                    agent_group=group,
                    input_has_agent_dim=True,
                    n_agents=len(agents),
                    centralised=False,
                    share_params=True,
                    device="cpu",
                    action_spec=Composite(),
                )
            yield name


def open_random_collector(
    task: TaskClass, n_envs: int
) -> contextlib.AbstractContextManager[Collector]:
    """Return a context with a compiled collector that plays a task with random discrete actions."""
    variant = _TaskVariant.build(task, ExperimentConfig(), continuous=False)
    return _open_random_collector(variant, n_envs, compiled=True)


@contextlib.contextmanager
def _open_random_collector(
    variant: _TaskVariant, n_envs: int, *, compiled: bool = False
) -> Iterator[Collector]:
    """Yield a collector whose policy chooses uniformly among the allowed actions."""
    simulator = variant.builder.build(n_envs, "training")
    modules: list[torch.nn.Module] = []
    for group, spec in variant.actions.items():
        zeros = spec.expand(n_envs, *spec.shape).zero()
        modules.append(TensorDictModule(zeros.clone, [], [(group, "action")]))
        is_masked, choices = group in variant.masked_groups, variant.choices.get(group, [])
        modules.append(RandomActions(group, spec, is_masked=is_masked, eps=1, choices=choices))
    try:
        yield Collector(
            simulator,
            TensorDictSequential(*modules),
            steps=STEPS_PER_BATCH,
            sampling_device=None,
            stream=RandomStream(0, "exploration"),
            compiler=Compiler(
                "Collection", enabled=compiled, retry_unavailable=False, log=lambda _: None
            ),
        )
    finally:
        simulator.env.close(raise_if_closed=False)


def _measure_random_play(variant: _TaskVariant, n_envs: int) -> dict[str, str]:
    """Return the report's lines on the speed and the return of random actions.

    Only each environment's first episode counts, so that short episodes are not favored.
    """
    returns = {group: torch.zeros(n_envs) for group in variant.group_map}
    has_ended, n_steps = torch.zeros(n_envs, dtype=torch.bool), 0

    first_frames = itertools.count(step=STEPS_PER_BATCH * n_envs)

    def add_first_returns(batch: TensorDictBase) -> None:
        first_frame = next(first_frames)
        if text := explain_batch(get_tensors(batch), first_frame, variant.group_map):
            raise DivergedError(text)
        done = batch["next", "done"].squeeze(-1).cpu()
        is_first_end = done & (done.cumsum(1) == 1) & ~has_ended.unsqueeze(1)
        for group, total in returns.items():
            total += (get_group_reward(batch, group, "episode_reward").cpu() * is_first_end).sum(1)
        has_ended.logical_or_(is_first_end.any(1))

    with _open_random_collector(variant, n_envs) as collector:
        add_first_returns(collector.collect())  # The first batch includes start-up, so is untimed.
        start = time.perf_counter()
        while not n_steps or not (has_ended.all() or time.perf_counter() - start > MAX_SECONDS):
            add_first_returns(collector.collect())
            n_steps += STEPS_PER_BATCH
        speed = n_steps * n_envs / (time.perf_counter() - start)
    means = {group: total[has_ended].mean().item() for group, total in returns.items()}
    result = f"return {format_returns(means)} over {format_count(int(has_ended.sum()), 'episode')}"
    return {
        "Speed": f"{speed:,.0f} steps a second in {format_count(n_envs, 'environment')}, "
        "not compiled",
        "Random play": result if has_ended.any() else f"no episode ended in {MAX_SECONDS} s",
    }


def _try_compiling(variant: _TaskVariant, n_envs: int) -> dict[str, str]:
    """Collect with the compiler on, and return the report's lines on how much was compiled."""
    with _open_random_collector(variant, n_envs, compiled=True) as collector:
        collector.collect()
        if reason := collector.compiler.graph_break_reason:
            return {"Compiled": f"the updates, but not collection: {reason}"}
        if not collector.stepper.traces_the_simulator:
            return {"Compiled": "all but the simulator itself"}
        collector.collect()  # The second batch compiles the resets, even if no episode has ended.
        eager = [line.rstrip(".") for line in collector.resets.report() if ": eager" in line]
        return {"Compiled": "yes", "Compiled resets": f"\n{'':<17}".join(eager) or "yes"}


def _try_restoring(variant: _TaskVariant, n_envs: int) -> str:
    """Load one collector's state into another, and say whether both then collect the same."""
    with (
        _open_random_collector(variant, n_envs) as original,
        _open_random_collector(variant, n_envs) as restored,
    ):
        for _ in range(3):
            original.collect()
        file = io.BytesIO()
        torch.save(original.state_dict(), file)
        if not restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True)):
            return f"no: episodes restart, since {restored.stepper.simulator.why_unrestored}"
        for _ in range(3):
            expected, actual = (flatten_tensors(each.collect()) for each in (original, restored))
            for key in (key for key in expected if "info" not in key):
                if not torch.equal(expected[key].nan_to_num(), actual[key].nan_to_num()):
                    return f"no: {key} differs afterwards, so something is not saved or not seeded"
    return "yes"
