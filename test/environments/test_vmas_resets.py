"""VMAS's resets run inside the compiled loop only if that gives what the eager resets give."""

import contextlib
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from vmas.simulator.core import Agent, Landmark, World
from vmas.simulator.utils import ScenarioUtils

from benchmarl.compilation.runtime.loop import Loop
from benchmarl.environments import from_vmas
from benchmarl.environments.vmas import spawning
from benchmarl.models import GruConfig
from benchmarl.tensordict_utils import flatten_tensors
from support.compiling import slow
from support.helpers import assert_same, outcome, python, tiny, trained
from support.restore_cases import TASKS
from support.toys import Reach


def get_sizes(n_envs, n_steps):
    return {
        "on_policy_n_envs_per_worker": n_envs,
        "on_policy_collected_frames_per_batch": n_steps * n_envs,
        "on_policy_minibatch_size": n_steps * n_envs,
    }


def start_collector(task, n_envs=12):
    """Return a collector that has taken eager steps, and whose resets may be compiled."""
    collector = tiny(task, compile="always", **get_sizes(n_envs, 3)).collector
    collector.compiler.enabled = False
    collector.collect()
    collector.compiler.enabled = True
    return collector


def reset(collector, mask, *, is_compiled=True):
    """Reset the environments in `mask`, and return the next input and the state, side by side."""
    current = collector._current.clone()
    current["done"], current["terminated"] = mask.unsqueeze(-1), mask.unsqueeze(-1).clone()
    with collector._simulator.active(), torch.no_grad():
        current = (collector.resets if is_compiled else collector.env.maybe_reset)(current)
    states = [body.state for body in collector.env.base_env._env.world.entities]
    tensors = [*flatten_tensors(current).values()]
    tensors += [tensor for s in states for tensor in (s.pos, s.vel, s.rot, s.ang_vel)]
    return torch.cat([tensor.reshape(len(mask), -1).float() for tensor in tensors], dim=1)


def get_report(collector):
    return " ".join(collector.resets.report())


def compute_ks_statistic(a, b):
    """Return the largest Kolmogorov-Smirnov statistic among the columns of two samples."""
    # The offset keeps rounding from moving a value that many samples share.
    points = (torch.cat([a, b]) + 1e-3).T.contiguous()
    shares = [
        torch.searchsorted(side.T.contiguous().sort().values, points) / len(side) for side in (a, b)
    ]
    return float((shares[0] - shares[1]).abs().max())


def compare_start_states(task, n_envs=48, repeats=6):
    """Return the statistic of compiled against eager start states, for some and for all."""
    collector, statistics = start_collector(task, n_envs), []
    for mask in (torch.arange(n_envs) % 6 > 0, torch.ones(n_envs, dtype=torch.bool)):
        reset(collector, mask)
        case = "all" if mask.all() else "some"
        if f"{case} environments: compiled" not in get_report(collector):
            statistics.append(None)
            continue
        # Both start from one random state, as a reset of all may draw a single sample for all.
        with collector._simulator.rollback_on_exit():
            sides = [[reset(collector, mask) for _ in range(repeats)]]
        sides.append([reset(collector, mask, is_compiled=False) for _ in range(repeats)])
        torch.testing.assert_close(sides[0][-1][~mask], sides[1][-1][~mask], rtol=0, atol=1e-5)
        compiled, eager = (torch.cat([each[mask] for each in side]) for side in sides)
        assert len(compiled.unique(dim=0)) >= 0.8 * len(eager.unique(dim=0))
        statistics.append(compute_ks_statistic(compiled, eager))
    return statistics


# With 240 samples on each side, chance exceeds this once in 10^5 columns.
MAX_STATISTIC = 0.23


@pytest.mark.parametrize(
    "task",
    [
        "dropout",
        slow("balance"),
        slow("navigation"),
        *(
            pytest.param(task, marks=pytest.mark.exhaustive)
            for task in TASKS
            if task not in ("dropout", "balance", "navigation")
        ),
    ],
)
def test_start_states_are_distributed_as_eager_ones_and_the_others_go_on(task):
    statistics = compare_start_states(task)
    if task in ("dropout", "balance", "navigation"):
        assert None not in statistics
    assert all(statistic < MAX_STATISTIC for statistic in filter(None, statistics))


@pytest.mark.slow
def test_the_comparison_notices_start_states_that_verification_cannot(monkeypatch):
    propose = spawning._propose

    def propose_too_narrowly(*arguments):
        position, is_free = propose(*arguments)
        return position * position.abs() ** 2, is_free

    monkeypatch.setattr(spawning, "_propose", propose_too_narrowly)
    assert min(compare_start_states("dropout")) > MAX_STATISTIC


@pytest.mark.slow
@pytest.mark.parametrize(("task", "expected"), [("sampling", True), ("simple_adversary", False)])
def test_a_slow_reset_of_all_is_made_row_by_row_if_that_gives_the_same(task, expected):
    collector, everyone = start_collector(task), torch.ones(12, dtype=torch.bool)
    states = torch.cat([reset(collector, everyone) for _ in range(4)])
    assert collector.resets.state_dict()["all"]["notes"]["row_by_row"] is expected
    assert len(states.unique(dim=0)) == 48


@pytest.mark.parametrize("n_proposals", [1, 48])
def test_proposals_give_the_positions_of_vmas_even_if_none_is_free(n_proposals, monkeypatch):
    monkeypatch.setattr(spawning, "MAX_PROPOSALS", n_proposals)
    torch.manual_seed(0)
    world, samples = World(4000, "cpu"), []
    occupied = torch.tensor([[0.0, 1.2], [0.6, 1.9]]).expand(4000, 2, 2)
    for patch in (spawning.patch_spawning(None), contextlib.nullcontext()):
        with patch:
            position = ScenarioUtils.find_random_pos_for_entity(
                occupied, None, world, 0.5, (-1, 1), (1, 2)
            )
        gaps = (position - occupied).norm(dim=-1)
        assert gaps.min() >= 0.5 - 1e-6
        samples.append(torch.cat([position.squeeze(1), gaps], dim=1))
    assert compute_ks_statistic(*samples) < 0.05


class CountsEpisodes(Reach):
    """A scenario whose reset reads the last episode. Subclasses add more to it."""

    def make_world(self, batch_dim, device):
        self.episodes = torch.zeros(batch_dim)
        self.count, self.total = 0, torch.zeros(())
        return super().make_world(batch_dim, device)

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.episodes[env_index] += 1
        self.also(env_index)

    def also(self, env_index):
        pass


ENDED = torch.arange(12) % 3 > 0


class StartsLaterEpisodesElsewhere(CountsEpisodes):
    def also(self, env_index):
        if env_index is not None:
            self.goal.state.pos[env_index] = 10 * self.episodes[env_index]


def test_a_reset_that_reads_the_last_episode_is_compiled_and_keeps_its_two_cases():
    collector = start_collector(from_vmas(StartsLaterEpisodesElsewhere, max_steps=8))
    scenario = collector.env.base_env._env.scenario
    held = scenario.episodes
    expected = held + 2 * ENDED
    for _ in range(2):
        reset(collector, ENDED)
    assert_same(held, expected)
    assert_same(scenario.goal.state.pos[ENDED, 0], 10 * expected[ENDED])
    assert scenario.goal.state.pos[~ENDED].abs().max() <= 1
    reset(collector, ENDED | True)
    assert scenario.goal.state.pos.abs().max() <= 1
    assert get_report(collector).count("compiled (1 graph(s)") == 2


class KeepsTheGoalAway(CountsEpisodes):
    def also(self, env_index):
        rows = slice(None) if env_index is None else env_index
        goal = self.goal.state.pos[rows].reshape(-1, 2).clone()
        while (goal.norm(dim=-1) < 0.6).any():
            is_close = goal.norm(dim=-1) < 0.6
            goal = torch.where(is_close[:, None], 2 * torch.rand_like(goal) - 1, goal)
        self.goal.set_pos(goal, batch_index=env_index)


@pytest.mark.slow
def test_a_rejection_loop_of_the_users_is_compiled():
    statistics = compare_start_states(from_vmas(KeepsTheGoalAway, max_steps=8))
    assert None not in statistics
    assert max(statistics) < MAX_STATISTIC


class RarelyAccepts(CountsEpisodes):
    odds = torch.ones(())

    def also(self, env_index):
        rows = slice(None) if env_index is None else env_index
        draw = torch.rand_like(self.episodes[rows])
        while (draw > self.odds).any():
            draw = torch.where(draw > self.odds, torch.rand_like(draw), draw)
        self.episodes[rows] = draw


@pytest.mark.slow
@pytest.mark.parametrize("first_odds", [0.2, 1.0], ids=["from the start", "by a curriculum"])
def test_a_rejection_loop_gets_more_rounds_if_it_needs_them(first_odds, monkeypatch):
    monkeypatch.setattr(RarelyAccepts, "odds", torch.tensor(first_odds))
    collector = start_collector(from_vmas(RarelyAccepts, max_steps=8), n_envs=100)
    scenario, mask = collector.env.base_env._env.scenario, torch.arange(100) > 0
    reset(collector, mask)
    RarelyAccepts.odds.fill_(0.2)
    for _ in range(40):
        reset(collector, mask)
        assert scenario.episodes[mask].max() <= 0.2
    compiled_calls, _, _ = collector.resets.state_dict()["some"]["counts"]
    assert compiled_calls >= 30, get_report(collector)


class CountsInPython(CountsEpisodes):
    def also(self, env_index):
        self.count += env_index is not None


class CountsInOneTensor(CountsEpisodes):
    def also(self, env_index):
        self.total += 1


class MakesAClosure(CountsEpisodes):
    def also(self, env_index):
        self.last_restarted = lambda: env_index


class DrawsWithPython(CountsEpisodes):
    def also(self, env_index):
        self.episodes[env_index] += random.random() > 0.999


class DrawsWithNumpy(CountsEpisodes):
    def also(self, env_index):
        self.episodes[env_index] += np.random.rand()


class SinglesOutAnEnvironment(CountsEpisodes):
    def also(self, env_index):
        if env_index == 11:
            self.goal.state.pos[env_index] = 3


class CountsInAList(CountsEpisodes):
    def make_world(self, batch_dim, device):
        self.counts = [0, 0]
        return super().make_world(batch_dim, device)

    def also(self, env_index):
        self.counts[1] += env_index is not None


class AsksForTheType(CountsEpisodes):
    def also(self, env_index):
        if type(env_index) is int:
            self.episodes[env_index] += self.episodes[env_index] > 3


kind_of = type


class AsksByAnAlias(CountsEpisodes):
    def also(self, env_index):
        if kind_of(env_index) is int:
            self.episodes[env_index] += self.episodes[env_index] > 3


class BranchesOften(CountsEpisodes):
    def also(self, env_index):
        self.episodes[env_index] += 1 if torch.rand(()) < 0.5 else 2


@pytest.mark.parametrize(
    ("scenario", "reason"),
    [
        (CountsInPython, "CountsInPython.count keeps changing"),
        slow(CountsInOneTensor, "changes the other environments"),
        slow(MakesAClosure, "keeps changing"),
        slow(DrawsWithPython, "Python's or NumPy's"),
        (DrawsWithNumpy, "Python's or NumPy's"),
        (SinglesOutAnEnvironment, "index other than"),
        slow(CountsInAList, "CountsInAList.counts keeps changing"),
        slow(AsksForTheType, "also() calls type()"),
        slow(AsksByAnAlias, "also() calls type()"),
        slow(BranchesOften, "branches on a tensor's value"),
    ],
)
def test_other_resets_are_the_scenarios_own_and_tracing_leaves_no_trace(scenario, reason):
    results = []
    for is_compiled in (False, True):
        collector = start_collector(from_vmas(scenario, max_steps=8))
        seen = [reset(collector, ENDED, is_compiled=is_compiled) for _ in range(6)]
        results.append([seen, collector._simulator.state_dict()])
    assert "some environments: eager" in get_report(collector)
    assert reason in get_report(collector)
    assert_same(*results)


class BranchesRarely(CountsEpisodes):
    odds = torch.zeros(())

    def also(self, env_index):
        if env_index is not None and torch.rand(()) < self.odds:
            self.goal.set_pos(torch.tensor([3.0, 3.0]), batch_index=env_index)


@pytest.mark.slow
def test_a_branch_that_the_trace_did_not_take_is_as_frequent_as_it_should_be(monkeypatch):
    monkeypatch.setattr(BranchesRarely, "odds", torch.zeros(()))
    collector = start_collector(from_vmas(BranchesRarely, max_steps=8))
    goal, mask, taken = collector.env.base_env._env.scenario.goal, torch.arange(12) < 2, 0
    reset(collector, mask)
    BranchesRarely.odds.fill_(0.1)
    for _ in range(300):
        reset(collector, mask)
        taken += int((goal.state.pos[mask, 0] == 3).sum())
    assert "more ran eagerly" in get_report(collector)
    # With new numbers after a failed guard, there would be about 11.
    assert 38 < taken < 85


class EndsUnevenly(CountsEpisodes):
    is_harder = False

    def make_world(self, batch_dim, device):
        self.episodes, self.left = torch.zeros(batch_dim), torch.zeros(batch_dim)
        world = World(batch_dim, device, dim_c=2)
        for i in range(2):
            world.add_agent(Agent(f"agent_{i}", collide=False, silent=False))
        self.goal, self.scale = Landmark("goal", collide=False), 1.0
        world.add_landmark(self.goal)
        return world

    def also(self, env_index):
        rows = slice(None) if env_index is None else env_index
        self.left[rows] = self.draw_length(rows)
        if self.is_harder:
            self.goal.state.pos[rows] = 3

    def draw_length(self, rows):
        return 12 * torch.rand_like(self.left[rows])

    def post_step(self):
        self.left -= 1

    def reward(self, agent):
        return self.observation(agent).sum(-1)

    def done(self):
        return self.left <= 0


class EndsByItsIndex(EndsUnevenly):
    """A scenario without chance, so that compiled and eager batches are the same."""

    def reset_world_at(self, env_index=None):
        rows = slice(None) if env_index is None else env_index
        self.episodes[rows] += 1
        self.goal.state.pos[rows] = self.episodes[rows, None]
        self.also(env_index)

    def draw_length(self, rows):
        return (torch.arange(len(self.left))[rows] + self.episodes[rows]) % 7 + 1


@pytest.mark.slow
def test_a_batch_is_one_run_of_the_loop_and_equals_an_eager_one(monkeypatch):
    eager, compiled = (
        tiny(
            from_vmas(EndsByItsIndex, max_steps=5),
            model=GruConfig(4, 1, mlp_num_cells=[4]),
            compile=mode,
            **get_sizes(6, 12),
        ).collector
        for mode in ("never", "always")
    )
    runs, run = [], Loop.run
    monkeypatch.setattr(Loop, "run", lambda *args: runs.append(run(*args)) or runs[-1])
    for batch in range(4):
        runs.clear()
        for collector in (eager, compiled):  # A curriculum takes effect at once.
            collector.env.base_env._env.scenario.is_harder = batch >= 2
        batches = compiled.collect().to_dict(), eager.collect().to_dict()
        torch.testing.assert_close(*batches, rtol=1e-4, atol=1e-4)
    assert runs == [12]


class HasNoisySteps(EndsUnevenly):
    """A scenario whose steps and resets draw from one stream."""

    def observation(self, agent):
        return super().observation(agent) + 0.1 * torch.rand(self.world.batch_dim, 2)

    def also(self, env_index):
        super().also(env_index)
        ScenarioUtils.spawn_entities_randomly(
            self.world.agents, self.world, env_index, 0.3, (-1, 1), (-1, 1)
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario", [HasNoisySteps, pytest.param(EndsUnevenly, marks=pytest.mark.exhaustive)]
)
def test_a_run_with_resets_inside_the_loop_restores_in_a_new_process(scenario):
    straight = trained(
        from_vmas(scenario, max_steps=8),
        compile="always",
        checkpoint_interval=1,
        **get_sizes(12, 15),
    )
    assert "Resets of some environments: compiled" in straight.compile_report()
    halfway = straight.folder_name / "checkpoints" / f"checkpoint_{2 * 12 * 15}.pt"
    python(
        "-m", "benchmarl", "resume", halfway, "experiment.save_folder=again", "--import", __name__
    )
    assert_same(outcome(straight.folder_name), outcome(Path("again", straight.name)))
