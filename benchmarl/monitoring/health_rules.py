"""The health checks: pure functions from what a group has shown to one line on what is wrong.

Most symptoms also occur in healthy runs. A solved task has no entropy, a sparse reward is constant
until it is found, and a single update can have a large KL divergence. So a symptom has to last, and
several count only while the return is no better than an untrained policy's. `docs/health.md`
lists the thresholds, and `benchmarks/health.py` replays the rules on finished runs.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence

from benchmarl.collapse import STANDARD_DEVIATIONS, estimate_std, is_collapse

# A symptom has to last for this many samples, or for the second number when the run ends.
WINDOW, FINAL_WINDOW = 5, 3
# A run that is shorter is a smoke test, whose statistics say nothing.
MIN_FRAMES = 1_000
MIN_EPISODES = 20
# The share of the way from the untrained return to that of the best episode so far.
LEARNED, SOLVED = 0.2, 0.8
# With noisy rewards the best episode is mostly luck, so less counts if it cannot be chance.
LEARNED_BEYOND_DOUBT = 0.05

MIN_GRADIENT_NORM = 1e-10
MAX_KL, MAX_KL_WHILE_LEARNING = 0.5, 5.0
# One such jump can leave a policy deterministic, after which its KL divergence is 0.
MAX_DISCRETE_JUMP, MAX_CONTINUOUS_JUMP = 1.0, 20.0
MIN_SHARE_OF_ENTROPY = 0.03  # For discrete actions.
MIN_ENTROPY_PER_DIMENSION = -3.0  # A Gaussian with a standard deviation of 0.012, on [-1, 1].
MIN_EXPLAINED_VARIANCE = 0.05
CRITIC_WINDOW, FINAL_CRITIC_WINDOW = 30, 8
CRITIC_FRAMES, FINAL_CRITIC_FRAMES = 100_000, 10_000
MIN_CRITIC_UPDATES = 300
MIN_REWARD_DENSITY = 0.02
SHORT_HORIZON = 10
SPARSE_FRAMES, SPARSE_EPISODES = 250_000, 2_000
MIN_SHARE_OF_ONE_STEP = 0.9
COLLAPSE_WINDOW = 10
BUDGET_WINDOW, FINAL_BUDGET_WINDOW = 50, 20
BUDGET_MARGIN = 0.1  # A cost swings around its budget, so it has to exceed it by this fraction.


@dataclasses.dataclass(frozen=True)
class Setting:
    """What the rules need to know about a group's task and policy.

    Attributes:
        max_steps: The longest that an episode can be.
        is_one_step_game: Whether episodes are meant to last one step.
        is_own_task: Whether the task is the user's code, whose rewards nobody has tested.
        n_actions: The number of discrete actions, or 0 if they are continuous.
        is_masked: Whether some actions may be unavailable.
        half_ranges: Half the range of each dimension of a continuous action.
        updates_per_iteration: The gradient updates in one iteration.
        budget: The cost budget, if the group learns to keep one. It may give up return for that.
    """

    max_steps: int
    is_one_step_game: bool = False
    is_own_task: bool = False
    n_actions: int = 0
    is_masked: bool = False
    half_ranges: Sequence[float] = ()
    updates_per_iteration: int = 1
    budget: float | None = None


@dataclasses.dataclass
class Evidence:
    """What one group has shown so far. A checkpoint stores these fields by name.

    Attributes:
        frames: The frames that were collected.
        episodes: The episodes that ended in them.
        iterations: The iterations in which the group was trained.
        began_untrained: Whether the first returns are those of an untrained policy.
        has_moving_opponents: Whether opponents learn too, so that a return measures no progress.
        constant_reward: The agents' mean reward if no agent's reward has ever changed, else None.
        are_agents_alike: Whether agents share weights, and have never differed in their inputs.
        returns: Mean returns, each over about one episode in every environment, or over more.
        episode_counts: The number of episodes in each of those means.
        worst_return: The lowest return of any episode.
        best_return: The highest return of any episode.
        samples: Series of "actor_gradient", "reward_density", "episode_cost", and values that the
            loss logs.
    """

    frames: int = 0
    episodes: int = 0
    iterations: int = 0
    began_untrained: bool = True
    has_moving_opponents: bool = False
    constant_reward: float | None = None
    are_agents_alike: bool = False
    returns: list[float] = dataclasses.field(default_factory=list)
    episode_counts: list[int] = dataclasses.field(default_factory=list)
    worst_return: float = math.inf
    best_return: float = -math.inf
    samples: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    def get_latest(self, name: str, count: int) -> list[float]:
        """Return the last `count` samples of a series, or none if it has fewer."""
        values = self.samples.get(name, [])
        return values[-count:] if len(values) >= count else []

    def measure_progress(self) -> float:
        """Return how far the return has come from the untrained one to the best episode's.

        This is 0 without progress and 1 on a solved task without noise, whatever the rewards'
        scale. Where returns cannot tell, it is 1, so that the doubt raises no alarm.
        """
        if self.has_moving_opponents or not self.began_untrained:
            return 1.0
        if len(self.returns) < 2:
            return 0.0
        untrained = min(self.returns[:2])
        latest = statistics.median_high(self.returns[1:][-FINAL_WINDOW:])
        possible = self.best_return - untrained
        share = (latest - untrained) / possible if possible > 0 else 0.0
        is_noise_known = len(self.returns) >= WINDOW
        if (
            share >= LEARNED_BEYOND_DOUBT
            and is_noise_known
            and self.exceeds_noise(latest - untrained)
        ):
            return max(share, LEARNED)
        return share

    def estimate_noise(self) -> float:
        """Estimate the standard deviation of one mean return, from the changes between them."""
        return estimate_std((b - a) / 2**0.5 for a, b in itertools.pairwise(self.returns))

    def exceeds_noise(self, gain: float) -> bool:
        """Return whether a difference between two mean returns is too large to be chance."""
        return gain > STANDARD_DEVIATIONS * self.estimate_noise() * 2**0.5


@dataclasses.dataclass(frozen=True)
class Case:
    """The argument of a rule.

    Attributes:
        evidence: What the group has shown.
        setting: Its task and policy.
        progress: The greatest progress of any trained group, since one may gain what another loses.
        is_final: Whether the run is ending, so that no more evidence will come.
    """

    evidence: Evidence
    setting: Setting
    progress: float
    is_final: bool

    @property
    def window(self) -> int:
        """The number of samples for which a symptom has to last."""
        return FINAL_WINDOW if self.is_final else WINDOW

    @property
    def is_stuck(self) -> bool:
        """Whether the return has had its chance to rise, and has not risen."""
        evidence = self.evidence
        has_had_time = self.is_final or len(evidence.returns) >= WINDOW
        return has_had_time and evidence.frames >= MIN_FRAMES and self.progress < LEARNED


def check_one_step_episodes(case: Case) -> str | None:
    """Find episodes that end at their first step, in a task that is no one-step game."""
    evidence, setting = case.evidence, case.setting
    if setting.is_one_step_game or evidence.episodes < MIN_EPISODES:
        return None
    if evidence.episodes < MIN_SHARE_OF_ONE_STEP * evidence.frames:
        return None
    cause = "The task probably reports done right after a reset: check its termination condition"
    return (
        f"Episodes last one step: {evidence.episodes:,} have ended in {evidence.frames:,} frames. "
        f"{'The time limit is 1: raise task.max_steps' if setting.max_steps == 1 else cause}."
    )


def check_constant_rewards(case: Case) -> str | None:
    """Find rewards that never change, unless the episodes' lengths make their returns differ."""
    evidence = case.evidence
    if evidence.constant_reward is None or evidence.best_return > evidence.worst_return:
        return None
    if case.is_final and case.setting.is_own_task:
        is_enough = evidence.frames >= MIN_FRAMES
    else:  # A sparse reward may only not have been found yet.
        is_long = case.is_final or evidence.frames >= SPARSE_FRAMES
        is_enough = is_long and evidence.episodes >= SPARSE_EPISODES
    if not is_enough:
        return None
    return (
        f"Rewards are constant: {evidence.constant_reward:.4g} in all {evidence.frames:,} frames, "
        "so there is nothing to learn from. Check the task's reward function. If it is sparse and "
        "has not been found yet, shape it or raise experiment.max_n_frames."
    )


def check_identical_agents(case: Case) -> str | None:
    """Find agents that share their weights, and that nothing tells apart."""
    evidence = case.evidence
    # Agents that start in the same place differ as soon as they have drawn different actions.
    is_enough = evidence.frames >= MIN_FRAMES and (case.is_final or evidence.episodes > 0)
    if not (evidence.are_agents_alike and is_enough):
        return None
    return (
        "The agents can only act alike: they share weights, and had identical observations in all "
        f"{evidence.frames:,} frames. Set experiment.observe_agent_id=true or "
        "experiment.share_policy_params=false."
    )


def check_exploding_kl(case: Case) -> str | None:
    """Find updates that keep moving the policy far from the one that collected the batch."""
    values = [abs(kl) for kl in case.evidence.samples.get("kl_approx", [])]
    if not values or case.evidence.frames < MIN_FRAMES:
        return None
    kl = statistics.median(values[-case.window :]) if len(values) >= case.window else 0
    # A narrow policy has a large KL divergence after a small step, and may still do well.
    if kl <= (MAX_KL if case.is_stuck else MAX_KL_WHILE_LEARNING):
        kl, limit = (
            max(values),
            MAX_DISCRETE_JUMP if case.setting.n_actions else MAX_CONTINUOUS_JUMP,
        )
        if kl <= limit or not case.is_stuck:
            return None
    return (
        f"The KL divergence is exploding: one iteration moved the policy by {kl:.3g}, where 0.01 "
        "to 0.1 is usual. The updates are too large: lower experiment.lr or "
        "experiment.on_policy_n_minibatch_iters, or set algorithm.target_kl=0.05."
    )


def check_collapsed_entropy(case: Case) -> str | None:
    """Find a policy that has become deterministic without having learned anything."""
    evidence, setting = case.evidence, case.setting
    if not (values := evidence.get_latest("entropy", case.window)) or not case.is_stuck:
        return None
    if setting.n_actions:
        uniform, highest = math.log(setting.n_actions), max(evidence.samples["entropy"])
        floor = MIN_SHARE_OF_ENTROPY * (highest if setting.is_masked else uniform)
    elif setting.half_ranges:
        floor = sum(MIN_ENTROPY_PER_DIMENSION + math.log(half) for half in setting.half_ranges)
    else:
        return None
    if (entropy := statistics.median(values)) >= floor:
        return None
    is_sac = "alpha" in evidence.samples
    knob = "alpha_init or algorithm.target_entropy" if is_sac else "entropy_coef"
    return (
        f"The entropy has collapsed to {entropy:.3g}, and the return has not risen: the policy "
        f"stopped exploring too early. Raise algorithm.{knob}, or lower experiment.lr."
    )


def check_no_actor_gradient(case: Case) -> str | None:
    """Find an actor that has never had a gradient, or has lost it without having learned."""
    evidence = case.evidence
    norms = evidence.samples.get("actor_gradient", [])
    # Without a baseline, a reward that has not been found yet gives a gradient of exactly 0.
    if len(norms) < (1 if case.is_final else WINDOW) or evidence.constant_reward == 0:
        return None
    if max(norms) == 0:
        return (
            "No gradient reaches the actor from its objective, so it cannot learn. Look for a "
            "detach(), no_grad(), argmax() or sample() between the policy and the loss, and check "
            "that an optimizer has the actor's parameters."
        )
    latest = evidence.get_latest("actor_gradient", 2 * case.window)
    # A stochastic policy loses its gradient as it converges, but a deterministic one does not.
    is_deterministic = bool(case.setting.half_ranges) and "entropy" not in evidence.samples
    is_early = case.is_stuck or (is_deterministic and case.progress < SOLVED)
    if latest and max(latest) < MIN_GRADIENT_NORM and is_early:
        return (
            f"No gradient reaches the actor any more: its norm is {latest[-1]:.2g}. Its outputs "
            "have probably saturated: lower experiment.lr, or set "
            "experiment.normalize_observations=true."
        )
    return None


def check_useless_critic(case: Case) -> str | None:
    """Find a critic that predicts the returns no better than a constant, and is not improving."""
    evidence, setting = case.evidence, case.setting
    count = FINAL_CRITIC_WINDOW if case.is_final else CRITIC_WINDOW
    values = evidence.get_latest("explained_variance", count)
    if (
        not values
        or evidence.frames < (FINAL_CRITIC_FRAMES if case.is_final else CRITIC_FRAMES)
        or evidence.iterations * setting.updates_per_iteration < MIN_CRITIC_UPDATES
        # A batch that holds only the ends of episodes may be unpredictable, but most are not.
        or statistics.quantiles(values, n=4)[-1] >= MIN_EXPLAINED_VARIANCE
    ):
        return None
    earlier, later = map(statistics.median, (values[: count // 2], values[count // 2 :]))
    # Rare rewards, one-step games and solved tasks leave a critic nothing to explain.
    density = evidence.samples.get("reward_density", [])[-count:]
    if (
        later - max(earlier, 0) > MIN_EXPLAINED_VARIANCE / 10
        or statistics.median(density or [0]) < MIN_REWARD_DENSITY
        or evidence.episodes >= MIN_SHARE_OF_ONE_STEP * evidence.frames
        or case.progress >= (LEARNED if setting.max_steps <= SHORT_HORIZON else SOLVED)
    ):
        return None
    return (
        f"The critic explains nothing: its explained variance is {later:.2g}, where 1 is perfect. "
        "Either the returns are too large for it, or its inputs do not predict them: set "
        "algorithm.normalize_values=true, and check the state or the observations that it reads."
    )


def check_collapsed_return(case: Case) -> str | None:
    """Find a return that has lost most of what it had gained, and has not come back."""
    evidence, count = case.evidence, FINAL_WINDOW if case.is_final else COLLAPSE_WINDOW
    returns = evidence.returns
    if len(returns) <= count + FINAL_WINDOW or evidence.frames < MIN_FRAMES:
        return None
    if evidence.has_moving_opponents or case.setting.budget is not None:
        return None
    # Medians of three ignore a lucky batch. The best of the latest returns ignores a passing dip.
    peak, start = max((sorted(returns[i : i + 3])[1], i) for i in range(len(returns) - count - 2))
    untrained, final = returns[0], max(returns[-count:])
    # Where rewards are sparse, most means are 0 and seem free of noise, and a few lucky episodes
    # make a peak. No standard deviation exceeds half the range, which bounds the standard error.
    if episodes := sum(evidence.episode_counts[start : start + 3]):
        error = (evidence.best_return - evidence.worst_return) / 2 / math.sqrt(episodes)
        if peak - final <= STANDARD_DEVIATIONS * error:
            return None
    if not evidence.began_untrained:  # The worst episode stands in for the untrained policy.
        untrained = evidence.worst_return
    gain, noise = evidence.best_return - untrained, evidence.estimate_noise()
    if not evidence.exceeds_noise(peak - untrained) or not is_collapse(
        untrained=untrained, peak=peak, final=final, largest_gain=gain, noise=noise
    ):
        return None
    return (
        f"The return has collapsed from {peak:.4g} to {returns[-1]:.4g}. Unless the task was made "
        "harder, the updates are unstable: lower experiment.lr, or anneal it with "
        "experiment.lr_schedule=linear."
    )


def check_over_budget(case: Case) -> str | None:
    """Find a cost that stays well above the budget that the group learns to keep."""
    evidence, budget = case.evidence, case.setting.budget
    count = FINAL_BUDGET_WINDOW if case.is_final else BUDGET_WINDOW
    costs = evidence.get_latest("episode_cost", count)
    if budget is None or not costs or evidence.frames < MIN_FRAMES:
        return None
    if min(costs) <= (1 + BUDGET_MARGIN) * budget:
        return None
    earlier, later = map(statistics.median, (costs[: count // 2], costs[count // 2 :]))
    if later - budget < (1 - BUDGET_MARGIN) * (earlier - budget) and not case.is_final:
        return None  # It is on its way down.
    return (
        f"The cost stays above the budget of {budget:g}: an episode costs {later:.3g}. Raise "
        "algorithm.multiplier_lr or algorithm.entropy_coef, train for longer, and check that some "
        "policy can keep this budget."
    )


# Causes come before their effects.
RULES: dict[str, Callable[[Case], str | None]] = {
    "one_step_episodes": check_one_step_episodes,
    "constant_rewards": check_constant_rewards,
    "identical_agents": check_identical_agents,
    "exploding_kl": check_exploding_kl,
    "collapsed_entropy": check_collapsed_entropy,
    "no_actor_gradient": check_no_actor_gradient,
    "useless_critic": check_useless_critic,
    "collapsed_return": check_collapsed_return,
    "over_budget": check_over_budget,
}


def diagnose(
    groups: Mapping[str, tuple[Evidence, Setting]], *, is_final: bool
) -> Iterator[tuple[str, str, str]]:
    """Yield the check's name, the group and the text, for each rule that a trained group fails."""
    progress = max((evidence.measure_progress() for evidence, _ in groups.values()), default=0)
    cases = {group: Case(*pair, progress, is_final) for group, pair in groups.items()}
    for name, rule in RULES.items():
        texts = {group: text for group, case in cases.items() if (text := rule(case))}
        # One group's return falls when its opponent learns. That is no collapse.
        if name == "collapsed_return" and len(texts) < len(cases):
            continue
        for group, text in texts.items():  # All groups share their episodes.
            yield name, "" if name == "one_step_episodes" else group, text
