"""A VMAS scenario's reset of one environment must leave the others alone, and reset its own."""

import functools
import random
import warnings

import pytest
import torch

from benchmarl.cli.commands import main
from benchmarl.environments import VmasTask, from_vmas, reset_check
from benchmarl.environments.builder import EnvBuilder
from benchmarl.storage.status_files import Status
from support.helpers import assert_same, tiny, weights
from support.tiers import parametrize_tiered
from support.toys import Reach


class Sound(Reach):
    """Has a flag that random play never raises, a timer, and values that resets recompute."""

    def make_world(self, batch_dim, device):
        self.has_won = torch.zeros(batch_dim, dtype=torch.bool)
        self.timers = {"agents": torch.zeros(2, batch_dim)}
        self.wind, self.n_resets = 0.0, 0
        return super().make_world(batch_dim, device)

    def measure(self):
        return (self.world.agents[0].state.pos - self.goal.state.pos).norm(dim=-1)

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.clear(slice(None) if env_index is None else env_index)
        self.distance, self.was_near = self.measure(), self.measure() < 1e-4
        self.scratch = torch.rand(self.world.batch_dim)
        self.n_resets += 1

    def clear(self, rows):
        self.has_won[rows] = False
        self.timers["agents"][:, rows] = 0

    def post_step(self):
        self.gain = self.distance - self.measure() + self.was_near
        self.distance, self.was_near = self.measure(), self.measure() < 1e-4
        self.has_won |= self.was_near
        self.timers["agents"] += 1

    def reward(self, agent):
        return self.gain + self.has_won + self.wind

    def done(self):
        return self.timers["agents"][0] > 5


class MovesAll(Sound):
    def clear(self, rows):
        super().clear(rows)
        self.goal.set_pos(torch.rand(self.world.batch_dim, 2), batch_index=None)


class WipesFlags(Sound):
    def clear(self, rows):
        super().clear(rows)
        self.has_won = torch.zeros_like(self.has_won)


class WipesTimers(Sound):
    def clear(self, rows):
        super().clear(slice(None))


class SharesWind(Sound):
    def clear(self, rows):
        super().clear(rows)
        self.wind = random.random()


class CountsInPython(Sound):
    def clear(self, rows):
        super().clear(rows)
        self.t = 0

    def pre_step(self):
        self.t += 1


class KeepsFlags(Sound):
    def clear(self, rows):
        if rows == slice(None):
            super().clear(rows)


class OnlyResetsAll(Reach):
    def reset_world_at(self, env_index=None):
        if env_index is None:
            super().reset_world_at(None)


class Misshapen(Sound):
    def clear(self, rows):
        self.goal.state.pos[rows] = torch.rand(self.world.batch_dim, 2)


def find_faults(task):
    return reset_check.check_resets(EnvBuilder(task, True, "cpu", 0, False)).faults


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        (Sound, None),
        (MovesAll, "changes goal.state.pos, self.distance in other environments"),
        (WipesFlags, "changes self.has_won in other environments"),
        (WipesTimers, "changes self.has_won, self.timers['agents'] in other environments"),
        (SharesWind, "changes self.wind"),
        (CountsInPython, "changes self.t in other environments"),
        (KeepsFlags, "does not set self.has_won, self.timers['agents'] in that environment"),
        (OnlyResetsAll, "does not set agent_0.state.pos, agent_1.state.pos, goal.state.pos in"),
        (Misshapen, "raises RuntimeError at test_reset_check.py:"),
    ],
)
def test_a_faulty_reset_is_named_with_what_it_touches(scenario, expected):
    faults = find_faults(from_vmas(scenario))
    assert len(faults) == (expected is not None), faults
    assert all(f"{scenario.__name__}.reset_world_at(env_index) {expected}" in f for f in faults)


@parametrize_tiered("name", [task.name for task in VmasTask], fast=["BUZZ_WIRE", "NAVIGATION"])
def test_a_built_in_scenario_raises_no_alarm(name):
    assert find_faults(VmasTask[name].get_from_yaml()) == []


@functools.cache
def draw_offset(n_envs):
    return torch.rand(())


class Remembers(MovesAll):
    """Keeps state outside its instances, which a check must leave as it is."""

    n_worlds = 0

    def make_world(self, batch_dim, device, **options):
        Remembers.n_worlds += 1
        world = super().make_world(batch_dim, device)
        self.wind = Remembers.n_worlds * options.get("gust") + draw_offset(1).item()
        return world


def test_a_faulty_reset_is_kept_with_the_runs_findings():
    with pytest.warns(UserWarning, match="reset_world_at"):
        run = tiny(from_vmas(MovesAll, max_steps=8), evaluation=False)
    run.run()
    (finding,) = Status.read(run.folder_name).findings
    assert finding.check == "faulty_reset" and "MovesAll.reset_world_at" in finding.text
    assert "MovesAll.reset_world_at" in (run.folder_name / "diagnostics.html").read_text()


def test_a_run_warns_of_it_and_keeps_its_bits(monkeypatch):
    def train():
        Remembers.n_worlds = 0
        draw_offset.cache_clear()
        run = tiny(from_vmas(Remembers, max_steps=8, gust=1), evaluation=False)
        run.step()
        return weights(run)

    with pytest.warns(UserWarning, match="Remembers.reset_world_at.* changes goal.state.pos"):
        checked = train()
    monkeypatch.setattr(reset_check, "warn_of_faulty_resets", lambda *_: [])
    monkeypatch.setattr("benchmarl.environments.vmas.common.warn_of_unread_keys", lambda *_: None)
    with warnings.catch_warnings(action="error"):
        assert_same(checked, train())


@pytest.mark.slow
def test_the_command_reports_the_fault_and_the_line_that_keeps_resets_eager(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["check", "task=vmas/own", f"task.scenario={__name__}.SharesWind"])
    printed = capsys.readouterr().out
    assert "Single resets:   faulty\n" in printed
    assert "Fault:           SharesWind.reset_world_at(env_index) changes self.wind" in printed
    assert "Resets of some environments: eager, because" in printed
    assert "test_reset_check.py:" in printed


@pytest.mark.slow
def test_the_command_says_whether_an_algorithms_update_compiles(capsys, tmp_path):
    small = ["model.num_cells=[8]", "experiment.off_policy_collected_frames_per_batch=200"]
    main(["check", "task=vmas/own", "task.scenario=support.toys.Reach", "algorithm=iql", *small])
    printed = capsys.readouterr().out
    assert "Compiled:        yes\nCompiled resets: yes\n" in printed
    assert "The update of agents: compiled" in printed
    assert not list(tmp_path.rglob("status.yaml"))
