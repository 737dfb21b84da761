"""What `EnvBuilder` makes of a TorchRL environment: seeds, checks, retries and transforms."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import TransformedEnv

from benchmarl.environments import GamesTask, from_pettingzoo
from benchmarl.environments.builder import EnvBuilder
from benchmarl.environments.checks import check_task, find_intermittent_groups
from benchmarl.environments.common import TaskClass
from benchmarl.environments.dtypes import conform_saved_input
from benchmarl.environments.transforms import AgentId, LastAction, make_recurrent_transforms
from benchmarl.errors import ConfigError, SimulatorError
from support.env_toys import ComeAndGo, Toy
from support.toys import Doors, DoorsTask
from support.vector_envs import open_simulator, play_randomly


def make_task(**members):
    """Return a `DoorsTask` whose environment class has these members replaced."""
    env_class = type("Changed", (Doors,), members)
    return type("Task", (DoorsTask,), {"get_env_fun": lambda *_: env_class})()


def test_each_seed_role_and_sub_environment_has_its_own_episodes():
    def observe(seed, role):
        env = EnvBuilder(DoorsTask(), False, "cpu", seed, False).build(2, role).env
        return env.reset()["agents", "observation"][:, 0, 0].tolist()

    assert observe(0, "training") == observe(0, "training")
    assert len({*observe(0, "training"), *observe(1, "training"), *observe(0, "other")}) == 6


def test_the_running_return_is_added_but_not_to_the_sample():
    builder = EnvBuilder(DoorsTask(), False, "cpu", 0, False)
    with builder.sample() as env:
        assert "episode_reward" not in env.observation_spec
    simulator = builder.build(2, "training")
    steps = play_randomly(simulator.env, 5)[0]["next"]
    assert torch.equal(steps["episode_reward"][:, :4], steps["reward"][:, :4].cumsum(1))
    assert torch.equal(steps["episode_reward"][:, 4], steps["reward"][:, 4])
    assert simulator.why_unrestored
    assert not simulator.may_step_past_end
    assert {"base", "copy 1's base", "copy 1's transform 0 (RewardSum)"} <= set(
        simulator.list_parts(with_objects=False)
    )


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"group_map": lambda *_: {"agents": ["a"]}}, r"gives 'agents' 1 agents"),
        ({"supports_discrete_actions": lambda _: False}, "says that its actions are continuous"),
        ({"get_env_fun": lambda *_: lambda: Doors(4)}, r"is of shape \[2, 3\].*\[2, 4\]"),
    ],
)
def test_a_task_that_disagrees_with_its_environment_is_refused(members, message):
    task = type("Task", (DoorsTask,), members)()
    with pytest.raises(ConfigError, match=message):
        check_task(task, task.get_env_fun(1, True, 0, "cpu")(), continuous_actions=True)


def test_a_reward_of_the_wrong_shape_is_named():
    class Batched(Doors):
        def __init__(self):
            super(Doors, self).__init__(batch_size=[2])
            self.action_spec, self.reward_spec = Categorical(2, (2,)), Unbounded((2, 1))
            self.generator = torch.Generator()

        def _reset(self, tensordict):
            return TensorDict(batch_size=[2])

        def _step(self, tensordict):
            return TensorDict(reward=torch.zeros(2, 3), batch_size=[2])

    task = type("Task", (DoorsTask,), {"get_env_fun": lambda *_: Batched})()
    with open_simulator(task) as simulator, pytest.raises(ConfigError, match=r"reward.*\[2, 3\]"):
        play_randomly(simulator.env, 1)


def test_a_reset_that_is_already_done_is_repeated():
    def make(n_done_resets):
        def reset(self, tensordict):
            self.n_resets = getattr(self, "n_resets", 0) + 1
            data = Doors._reset(self, tensordict).set("state", torch.full((5,), self.n_resets))
            return data.set("done", torch.tensor([self.n_resets <= n_done_resets]))

        return EnvBuilder(make_task(_reset=reset), False, "cpu", 0, False).env_fun(1, "test")()

    assert make(3).reset()["state"][0] == 4
    with pytest.raises(SimulatorError, match="already over after each of 100 resets"):
        make(1000).reset()


def test_only_a_mask_outside_the_observation_spec_marks_agents_that_sit_out():
    task = from_pettingzoo(Toy)
    env = TransformedEnv(task.get_env_fun(1, False, 0, "cpu")())
    assert find_intermittent_groups(task, env) == {"agent"}
    task.observation_spec = lambda env: env.full_observation_spec_unbatched
    assert find_intermittent_groups(task, env) == set()


def test_an_older_saved_input_gets_the_missing_infos_and_the_current_dtypes():
    with open_simulator(from_pettingzoo(Toy)) as simulator:
        saved = simulator.env.reset().exclude(("agent", "info", "time"))
        saved["agent", "observation"] = saved["agent", "observation"].double()
        conformed = conform_saved_input(saved, simulator.env)
    assert conformed["agent", "info", "time"].isnan().all()
    assert conformed["agent", "observation"].dtype == torch.float


def test_agents_observe_their_id_and_their_last_action():
    def make_transforms():
        last_action = LastAction("agent", Categorical(3, (3,)), is_intermittent=True)
        return [AgentId("agent", 3), last_action]

    with open_simulator(from_pettingzoo(ComeAndGo), 1, transforms=make_transforms) as simulator:
        steps = play_randomly(simulator.env, 9)[0][0]["agent"]
    assert (steps["agent_id"] == torch.eye(3)).all()
    actions, observed = torch.nn.functional.one_hot(steps["action"], 3), steps["last_action"]
    assert not observed[[0, 8]].any()
    assert (observed[1:8, 0] == actions[:7, 0]).all()
    assert (observed[3:8, 1] == actions[2, 1]).all()  # It died in the third step.
    assert not observed[:5, 2].any()  # It first acts in the fifth.


def test_a_continuous_last_action_is_a_copy():
    step = TensorDict({("agents", "action"): torch.rand(2, 4)})
    value = LastAction("agents", Bounded(-1, 1, (2, 4))).make_next_value(step)
    assert torch.equal(value, step["agents", "action"])
    assert value is not step["agents", "action"]


def test_a_hidden_state_starts_at_zero_and_episode_starts_are_marked():
    hidden = {"agents": Composite(hidden=Unbounded((2, 3)), shape=(2,)), "other": Composite()}
    task = GamesTask.MEMORY.get_task()
    with open_simulator(task, transforms=lambda: make_recurrent_transforms(hidden)) as simulator:
        steps, _ = play_randomly(simulator.env, 6)
    assert steps["is_init"][0].flatten().tolist() == [1, 0, 0, 0, 1, 0]
    assert torch.equal(steps["agents", "hidden"][:, 0], torch.zeros(2, 2, 3))
    assert len(make_recurrent_transforms({"agents": Composite()})) == 1


def test_an_info_is_averaged_over_the_ends_of_episodes_without_nan():
    done = torch.tensor([[True], [False], [True], [True]])
    info = {"won": torch.tensor([1, 9, torch.nan, 0])}
    batch = TensorDict(next={"done": done, "info": info}, batch_size=4)
    assert TaskClass.log_info(batch) == {"collection/info/won": 0.5}
    assert TaskClass.log_info(batch[1:3]) == {}
