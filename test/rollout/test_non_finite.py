"""A NaN or an infinity is traced to what first held it, and never reaches a checkpoint."""

import pytest
import torch

from benchmarl.algorithms import Ippo, IppoConfig
from benchmarl.environments import from_pettingzoo, from_vmas
from benchmarl.errors import DivergedError
from benchmarl.evaluation.check_task import inspect_task
from benchmarl.experiment import Callback, ExperimentConfig
from benchmarl.rollout.non_finite import explain_batch
from benchmarl.storage.checkpoint import read_checkpoint
from support.env_toys import WaitsByMask
from support.helpers import newest_checkpoint, tiny
from support.tiers import parametrize_tiered
from support.toys import Reach


class Breaks(Reach):
    """From its `step`-th step on, environment 1 gives agent_1 a `value` as its `entry`."""

    def make_world(self, batch_dim, device, entry, value, step):
        self.entry, self.value, self.step = entry, float(value), step
        self.clock = torch.zeros(batch_dim)
        self.is_chosen = torch.arange(batch_dim) == 1
        return super().make_world(batch_dim, device)

    def post_step(self):
        self.clock += 1

    def spoil(self, entry, agent, values):
        if entry not in self.entry or agent.name != "agent_1":
            return values
        delay = self.entry.index(entry) > 0
        return torch.where(self.is_chosen & (self.clock >= self.step + delay), self.value, values)

    def observation(self, agent):
        x, y = super().observation(agent).unbind(-1)
        return torch.stack([x, self.spoil("observation", agent, y)], -1)

    def reward(self, agent):
        return self.spoil("reward", agent, agent.state.pos[:, 0])


def make_task(entry, value="nan", step=9):
    return from_vmas(Breaks, max_steps=20, entry=entry, value=value, step=step)


def list_floats(state):
    if isinstance(state, dict | list | tuple):
        for item in state.values() if isinstance(state, dict) else state:
            yield from list_floats(item)
    elif isinstance(state, torch.Tensor) and state.is_floating_point():
        yield state


# The 39th step is in the seventh batch, which begins after 72 frames of two environments.
WHERE = r"^In environment 1, at its step 39 \(frame 78\), the "
REWARD = WHERE + r"reward of agent_1 \(group 'agents'\) is "
OBSERVATION = WHERE + r"observation of agent_1 \(group 'agents'\) is "
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}


@parametrize_tiered("mode", ["never", "always"], fast=["never"])
@pytest.mark.parametrize(
    ("algorithm", "entry", "value", "config", "message"),
    [
        ("ippo", "observation", "nan", {}, OBSERVATION + "nan in component 1"),
        ("ippo", "reward, then observation", "nan", {}, REWARD + "nan"),
        ("iql", "observation, then reward", "inf", NORMALIZED, OBSERVATION + "inf in component 1"),
        ("iql", "reward", "-inf", NORMALIZED, REWARD + "-inf"),
    ],
)
def test_the_first_holder_is_named(algorithm, entry, value, config, message, mode):
    settings = {"checkpoint_interval": 12, "keep_checkpoints_num": 1, "evaluation": False}
    run = tiny(
        make_task(entry, value, 39), algorithm, compile=mode, max_n_iters=8, **settings, **config
    )
    with pytest.raises(DivergedError, match=message):
        run.run()
    file = newest_checkpoint(run.folder_name)
    assert file.name == "checkpoint_72.pt"
    assert not any(tensor.isnan().any() for tensor in list_floats(read_checkpoint(file)))


@pytest.mark.slow
def test_it_is_traced_if_the_verification_of_a_graph_meets_it_first():
    run = tiny(make_task("reward, then observation"), compile="always", evaluation=False)
    with pytest.raises(DivergedError, match=r"at its step 9 \(frame 18\), the reward of agent_1"):
        run.step()


def test_an_evaluation_that_meets_it_first_says_so():
    run = tiny(make_task("observation"))
    with pytest.raises(DivergedError, match=r"^Evaluation failed in environment 1: .* of agent_1"):
        run.step()


@pytest.mark.filterwarnings("ignore:.*has no effect")
def test_whole_episodes_are_told_apart():
    run = tiny(make_task("reward"), "ippo", episodes={"enabled": True}, evaluation=False)
    with pytest.raises(
        DivergedError, match=r"environment 1, at step 9 of its episode \(frame 29\)"
    ):
        run.step()


def test_a_state_and_a_reset_are_named():
    tensors = {"state": torch.zeros(2, 3, 4), ("next", "reward"): torch.zeros(2, 3, 1)}
    assert explain_batch(tensors, 0) is None
    tensors["state"][1, 1, 2] = tensors["next", "reward"][0, 1] = torch.nan
    assert explain_batch(tensors, 100).startswith(
        "In environment 1, before its step 52 (frame 104), the state is nan in component "
        "2. It comes from a reset."
    )


def test_without_the_check_of_batches_the_loss_names_it():
    run = tiny(make_task("reward", step=2), health={"stop_on_nan": False})
    with pytest.raises(DivergedError, match=r"is nan. In the minibatch, the \w+ of agent_1"):
        run.step()


def test_a_value_that_is_clipped_or_replaced_does_no_harm():
    class Cleans(Callback):
        def on_batch_collected(self, batch):
            batch["next", "agents", "reward"].nan_to_num_(0)

    tiny(make_task("reward", "inf"), reward_clip=1, evaluation=False, max_n_iters=2).run()
    run = tiny(make_task("reward"), callbacks=[Cleans()], evaluation=False, max_n_iters=2)
    run.run()
    assert run.total_frames == 24


@parametrize_tiered("mode", ["never", "always"], fast=["never"])
@pytest.mark.parametrize("task", ["balance", "games/bandit", "pettingzoo"])
def test_a_weight_is_named_and_not_saved(task, mode):
    run = tiny(from_pettingzoo(WaitsByMask) if task == "pettingzoo" else task, compile=mode)
    run.step()
    next(run.policy.parameters()).data[0] = torch.nan
    with pytest.raises(DivergedError, match=r"the weight \S+ became nan. No checkpoint"):
        run.save_checkpoint()
    with pytest.raises(DivergedError, match=r"the weight \S+ became nan"):
        run.step()


def train_with_loss(extra_loss, mode):
    class Mine(Ippo):
        def process_loss_vals(self, group, loss_vals):
            loss_vals = super().process_loss_vals(group, loss_vals)
            return loss_vals.set("loss_critic", extra_loss(loss_vals["loss_critic"]))

    class MineConfig(IppoConfig):
        @staticmethod
        def associated_class():
            return Mine

    tiny("games/bandit", MineConfig(), compile=mode).step()


@parametrize_tiered("mode", ["never", "always"], fast=["never"])
def test_a_loss_is_named_and_so_is_the_line_whose_gradient_is_not_finite(mode):
    finite = "The weights and the minibatch are finite"
    with pytest.raises(DivergedError, match=f"^loss_critic of group 'agents' is inf. {finite}"):
        train_with_loss(lambda loss: loss.detach() / 0 + loss, mode)
    with pytest.raises(DivergedError) as caught:
        train_with_loss(lambda loss: (loss * 0).sqrt(), mode)
    assert caught.match(r"loss_critic of group 'agents' is finite \(0\), but its gradient norm")
    assert caught.match(r"not finite is that of Sqrt at test_non_finite.py:\d+")


def test_a_value_that_a_callback_has_put_in_is_found_in_the_minibatch():
    class Poison(Callback):
        def on_batch_collected(self, batch):
            batch["next", "agents", "reward"][:, :, 2] = torch.nan

    with pytest.raises(DivergedError, match=r"In the minibatch, the reward of agent_2 .* is nan"):
        tiny(algorithm="iql", callbacks=[Poison()]).step()


def test_check_reports_it_as_a_fault():
    (fault,) = inspect_task(make_task("reward"), ExperimentConfig()).faults
    assert fault.startswith("In environment 1, at its step 9 (frame 82), the reward of")
