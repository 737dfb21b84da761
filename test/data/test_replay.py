"""A replay buffer returns what it was given, stores it compactly, and survives a restore."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer

from benchmarl.algorithms import Iql, IqlConfig
from benchmarl.data.replay.n_step import STEPS, n_step_transitions
from benchmarl.data.replay.prioritized import PriorityTreeSampler
from benchmarl.data.replay.sequences import Sequences
from benchmarl.data.replay.storage import TransitionStorage
from benchmarl.errors import ConfigError
from benchmarl.experiment import Callback, Experiment
from benchmarl.models import GruConfig
from benchmarl.models.recurrent import STEP_MASK
from support.helpers import assert_differ, assert_same, newest_checkpoint, tiny, trained, weights

OFF_POLICY = [
    "qmix",
    *(
        pytest.param(name, marks=pytest.mark.slow)
        for name in ("maddpg", "iddpg", "masac", "isac", "vdn", "iql")
    ),
]
GAME = "games/memory"
PRIORITIZED = {"off_policy_use_prioritized_replay_buffer": True}


def random_batch(generator, envs, steps):
    seen = torch.rand(envs, steps + 1, 2, 3, generator=generator)
    done = torch.rand(envs, steps, 1, generator=generator) < 0.3
    last = torch.rand(envs, steps, 2, 3, generator=generator)
    following = {
        "g": TensorDict(
            x=torch.where(done[..., None], last, seen[:, 1:]), batch_size=[envs, steps, 2]
        ),
        "reward": torch.rand(envs, steps, 1, generator=generator),
        "done": done,
    }
    now = TensorDict(x=seen[:, :-1], batch_size=[envs, steps, 2])
    return TensorDict({"g": now, "next": following}, [envs, steps])


@pytest.mark.parametrize("seed", range(12))
def test_what_is_read_is_what_was_written(seed, tmp_path):
    generator = torch.Generator().manual_seed(seed)
    capacity, sequences = 5 + 3 * seed, Sequences(7, 3, seed % 4 // 2)

    def empty():
        folder = tmp_path / "buffer" if seed % 3 == 0 else None
        storage = TransitionStorage(capacity, device="cpu", observed=[("g", "x")], folder=folder)
        return TensorDictReplayBuffer(storage=storage, collate_fn=lambda sample: sample)

    buffer, written = empty(), {}
    for turn in range(12):
        batch = random_batch(generator, 1 + turn % 3, 7)
        if seed > 5:
            batch = n_step_transitions(batch, n=3, gamma=0.5, rewards=["reward"], segment_length=7)
        items = sequences.cut(batch) if seed % 2 else batch.reshape(-1)
        written |= zip(buffer.extend(items.copy()).tolist(), items, strict=True)
        if turn % 5 == 4:
            state, buffer = buffer.state_dict(), empty()
            buffer.load_state_dict(state)
        expected = torch.stack([written[row] for row in range(len(written))])
        assert buffer[:]["next", "g"].shape == expected["next", "g"].shape
        assert_same(buffer[:].to_dict(), expected.to_dict())


def test_the_observations_at_the_ends_of_overwritten_episodes_make_room():
    storage = TransitionStorage(20, device="cpu", observed=[("g", "x")])
    buffer = TensorDictReplayBuffer(storage=storage, collate_fn=lambda sample: sample)
    generator = torch.Generator().manual_seed(0)
    for _ in range(30):
        buffer.extend(random_batch(generator, 1, 7).reshape(-1))
    assert len(storage.state_dict()["ends"]["g", "x"]) <= 20


def test_each_step_enters_the_loss_of_exactly_one_sequence():
    batch = TensorDict(time=torch.arange(7).expand(2, 7), batch_size=[2, 7])
    sequences = Sequences(steps=7, length=3, burn_in=1).cut(batch)
    assert sequences["time"].tolist() == [[0, 1, 2, 3], [2, 3, 4, 5], [3, 4, 5, 6]] * 2
    assert sequences["time"][sequences[STEP_MASK]].tolist() == list(range(7)) * 2


def test_an_n_step_transition_ends_at_a_segments_end_and_at_a_break():
    batch = TensorDict({("next", "done"): torch.zeros(1, 6, 1, dtype=torch.bool)}, [1, 6])
    breaks = torch.tensor([[False, False, False, True, False, False]])
    result = n_step_transitions(batch, n=3, gamma=1, rewards=[], segment_length=3, breaks=breaks)
    assert result[STEPS].flatten().tolist() == [3, 2, 1, 1, 2, 1]


def test_n_step_sums_rewards_until_the_episode_or_the_batch_ends():
    following = {
        "reward": torch.tensor([1.0, 2, 4, 8, 16, 32]).view(1, 6, 1),
        "done": torch.tensor([0, 0, 0, 1, 0, 0]).bool().view(1, 6, 1),
        "x": torch.arange(1, 7).view(1, 6),
    }
    batch = TensorDict({"next": following}, [1, 6])
    result = n_step_transitions(batch, n=3, gamma=0.5, rewards=["reward"], segment_length=6)
    assert result["next", "reward"].flatten().tolist() == [3, 6, 8, 8, 32, 32]
    assert result["next", "x"].flatten().tolist() == [3, 4, 4, 4, 6, 6]
    assert result["next", "done"].flatten().tolist() == [0, 1, 1, 1, 0, 0]
    assert result[STEPS].flatten().tolist() == [3, 3, 2, 1, 2, 1]


@pytest.mark.parametrize("algorithm", ["iql", pytest.param("vdn", marks=pytest.mark.slow)])
def test_an_n_step_target_is_discounted_by_its_steps(algorithm):
    run = tiny(algorithm=algorithm, gamma=0.5, group_overrides={"agents": {"n_step": 3}}, lr=0)
    run.step()
    loss, stored = run.losses["agents"], run.replay_buffers["agents"][:]
    for name, tensor in loss.state_dict().items():  # Every value is 0, and 8 in the target.
        if name.endswith(("weight", "bias")):
            tensor.fill_(8 * (name.startswith("target") and name.endswith("2.bias")))
    key = ("next", "agents", "reward") if algorithm == "iql" else ("next", "reward")
    stored[key] = torch.zeros_like(stored[key])
    target = (8 if algorithm == "iql" else 32) * 0.5 ** torch.tensor([3, 3, 3, 3, 2, 1])
    torch.testing.assert_close(loss(stored)["loss"], target.square().mean())


@pytest.mark.parametrize("algorithm", OFF_POLICY)
def test_a_frame_takes_little_more_than_one_observation(algorithm):
    sizes = {"off_policy_collected_frames_per_batch": 200, "off_policy_memory_size": 200}
    run = tiny(algorithm=algorithm, task_config={"max_steps": 100}, evaluation=False, **sizes)
    run.step()
    observation, action, signals = 4 * 16 * 4, 32, 4 * 6
    per_frame = run.replay_buffers["agents"].storage.nbytes / 200
    assert observation < per_frame < observation + action + signals + 12


class Remembering(Iql):
    def process_batch(self, group, batch):
        self.returned = super().process_batch(group, batch).set("mine", torch.rand(batch.shape))
        return self.returned


class RememberingConfig(IqlConfig):
    @staticmethod
    def associated_class():
        return Remembering


def test_a_users_algorithm_gets_every_key_that_it_returned():
    run = tiny(algorithm=RememberingConfig())
    run.step()
    assert_same(
        run.replay_buffers["agents"][:].to_dict(), run.algorithm.returned.reshape(-1).to_dict()
    )


class Reader(Callback):
    def on_train_step(self, batch, group):
        self.keys = set(batch[group].keys())


@pytest.mark.slow
def test_a_callback_that_reads_minibatches_gets_every_key_and_changes_nothing():
    reader = Reader()
    watched, half = (trained(algorithm="isac", callbacks=[reader], max_n_iters=n) for n in (4, 2))
    assert {"loc", "episode_reward", "td_error"} <= reader.keys
    assert_same(weights(watched), weights(trained(algorithm="isac")))
    without = {"restore_file": half.folder_name, "resume": {"accept_changes": True}}
    assert_same(weights(watched), weights(trained(algorithm="isac", **without)))


def test_items_are_drawn_by_priority_and_weighted_against_it():
    sampler, priorities = PriorityTreeSampler(alpha=0.5, beta=0.7), torch.arange(1.0, 601) % 5 + 1
    sampler.update_priority(torch.arange(600), priorities)
    probabilities = priorities.sqrt() / priorities.sqrt().sum()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        index, info = sampler.sample(range(600), 30_000)
    assert index.unique().tolist() == list(range(600))
    shares = (index % 5).bincount() / len(index)
    torch.testing.assert_close(shares, probabilities[:5] * 120, atol=0.01, rtol=0)
    torch.testing.assert_close(
        info["priority_weight"], (probabilities[index] / probabilities.min()) ** -0.7
    )
    sampler.mark_update(torch.tensor([600]))
    assert sampler.get_probabilities()[600] == pytest.approx(sampler.get_probabilities().max())


class Surprise(Callback):
    def on_batch_collected(self, batch):
        batch["next", "agents", "reward"][1, 2] = 1000


@pytest.mark.parametrize("algorithm", OFF_POLICY)
def test_priorities_follow_the_errors_and_weights_reach_the_loss(algorithm):
    runs = [
        tiny(
            algorithm=algorithm,
            callbacks=[Surprise()],
            off_policy_train_batch_size=200,
            off_policy_prb_alpha=0.5,
            off_policy_prb_beta=beta,
            lr=1e-4,
            evaluation=False,
            **PRIORITIZED,
        )
        for beta in (0, 1)
    ]
    for run in runs:
        run.step()
    sampler = runs[0].replay_buffers["agents"].sampler
    assert sampler.get_probabilities().argmax() == 8
    assert sampler.default_priority == pytest.approx(1000, rel=0.02)
    assert_differ(*map(weights, runs))


def test_priorities_length_and_cursor_survive_two_restores():
    straight = trained(GAME, "iql", max_n_iters=5, **PRIORITIZED)
    run = trained(GAME, "iql", max_n_iters=1, **PRIORITIZED)
    for iterations in (3, 5):
        saved = run.replay_buffers["agents"].state_dict()
        run = Experiment.reload_from_file(run.folder_name, {"max_n_iters": iterations})
        assert_same(saved, run.replay_buffers["agents"].state_dict())
        run.run()
    assert_same(*(r.replay_buffers["agents"].state_dict() for r in (straight, run)))


def test_a_checkpoint_holds_the_filled_part_and_saving_copies_none_of_it(monkeypatch):
    run = tiny(algorithm="iql", off_policy_memory_size=1_000_000)
    run.step()
    (column,) = (
        c for c in run.replay_buffers["agents"].storage._columns.values() if c.shape[-1] == 16
    )
    save, addresses = torch.save, []

    def spy(content, file):
        addresses.extend(
            c.data_ptr() for c in content["buffer_agents"]["_storage"]["columns"].values()
        )
        save(content, file)

    monkeypatch.setattr(torch, "save", spy)
    assert run.save_checkpoint().stat().st_size < 300_000
    assert column.data_ptr() in addresses


@pytest.mark.slow
def test_a_state_in_memory_keeps_its_own_buffer():
    straight, run = trained(algorithm="iql"), tiny(algorithm="iql")
    run.step()
    state = run.state_dict()
    for _ in range(2):
        run.step(), run.step(), run.step()
        assert_same(weights(straight), weights(run))
        run.load_state_dict(state)


def test_a_buffer_that_was_left_out_is_refilled_before_any_update(capsys):
    class Lengths(Callback):
        def on_train_step(self, batch, group):
            lengths.append(len(self.experiment.replay_buffers[group]))

        def on_episode_step(self, step, env_index):
            steps.append(env_index)

    lengths, steps = [], []
    settings = {"exclude_buffer_from_checkpoint": True, "off_policy_memory_size": 100}
    half = trained(GAME, "iql", max_n_iters=3, **settings)
    assert torch.load(newest_checkpoint(half.folder_name))["buffer_agents"] is None
    run = trained(GAME, "iql", restore_file=half.folder_name, callbacks=[Lengths()], **settings)
    assert "refilled" in capsys.readouterr().err
    assert (lengths, len(steps), run.total_frames) == ([48, 48], 48, 48)


def test_replay_on_disk_gives_the_same_bits_and_is_removed():
    run = tiny(GAME, "qmix", buffer_device="disk")
    run.step()
    files = set((run.folder_name / "buffer_agents").iterdir())
    # Twelve frames are stored, but the files have room for all thirty.
    assert (
        sum(file.stat().st_size for file in files)
        > 2 * run.replay_buffers["agents"].storage.nbytes
        > 0
    )
    onlooker = Experiment.reload_from_file(run.save_checkpoint())
    onlooker.evaluate()
    onlooker.close()
    assert set((run.folder_name / "buffer_agents").iterdir()) == files
    run.run()
    assert not (run.folder_name / "buffer_agents").exists()
    assert_same(weights(run), weights(trained(GAME, "qmix")))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"off_policy_memory_size": 10**11}, r"replay buffer .* 31,600.0 GB.*buffer_device=disk"),
        ({"off_policy_memory_size": 10**13, "buffer_device": "disk"}, "the disk of .*memory_size"),
        ({"off_policy_memory_size": 10**12, **PRIORITIZED}, "A replay buffer of .* needs"),
        ({"off_policy_collected_frames_per_batch": 10**11}, r"A batch .* GB.*frames_per_batch"),
    ],
)
def test_what_cannot_fit_is_refused_at_set_up(settings, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        tiny(algorithm="iql", **settings)
    assert not any(tmp_path.iterdir())


def test_a_restore_may_change_how_replay_is_kept(capsys):
    folder = trained(GAME, "iql", max_n_iters=2).folder_name
    changes = {"off_policy_memory_size": 100, "off_policy_train_batch_size": 5, **PRIORITIZED}
    run = tiny(GAME, "iql", restore_file=folder, save_folder="larger", **changes)
    run.step()
    buffer = run.replay_buffers["agents"]
    assert len(buffer) == len(buffer.sampler.get_probabilities()) == 36
    assert len(buffer.sample()) == 5
    run = tiny(GAME, IqlConfig(n_step=2), restore_file=folder, save_folder="longer")
    run.step()
    assert "It is emptied" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="off_policy_memory_size=10"):
        tiny(GAME, "iql", restore_file=folder, off_policy_memory_size=10)


@pytest.mark.slow
def test_a_restore_says_what_becomes_of_the_saved_frames(capsys):
    def stored(folder, **settings):
        run = tiny(restore_file=folder, save_folder=str(next(names)), max_n_iters=9, **settings)
        run.step()
        return len(run.replay_buffers["agents"]), capsys.readouterr().err

    names, algorithm = iter(range(9)), IqlConfig(n_step=2)
    folder = trained(algorithm=algorithm).folder_name
    for change, notice in (
        ({"callbacks": [Reader()]}, "minibatches have no others"),
        ({"reward_clip": 1}, "the old reward_clip"),
        ({"gamma": 0.5}, "the old gamma"),
    ):
        length, said = stored(folder, algorithm=algorithm, **change)
        assert (length, notice in said) == (30, True)
    recurrent = {"algorithm": "iql", "model": GruConfig(4, mlp_num_cells=[])}
    folder = trained(**recurrent, sequence_length=2).folder_name
    length, said = stored(folder, **recurrent, sequence_length=3)
    assert (length, "It is emptied" in said) == (4, True)


def test_a_state_with_no_frames_empties_the_buffer_and_an_emptied_one_is_not_refilled():
    run = tiny(GAME, "iql")
    first = run.state_dict()
    run.step(), run.step()
    later, buffer = run.state_dict(), run.replay_buffers["agents"]
    run.load_state_dict(first)
    assert len(buffer) == 0
    run.load_state_dict(later)
    buffer.empty()
    run.step()
    assert len(buffer) == 12


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("item", [(), (7,)], ids=["frames", "sequences"])
def test_frame_stacks_are_returned_whole_although_each_image_is_stored_once(item, n):
    key, generator = ("g", "observation", "frames"), torch.Generator().manual_seed(0)
    storage = TransitionStorage(5 if item else 50, device="cpu", observed=[key])
    buffer, written = TensorDictReplayBuffer(storage=storage, collate_fn=lambda x: x), []
    for _ in range(9):
        images = torch.randint(256, (2, 11, 3), generator=generator, dtype=torch.uint8)
        stacks = images.unfold(1, 4, 1)
        done = torch.rand(2, 7, 1, generator=generator) < 0.15
        following = torch.where(done.unsqueeze(-1), stacks[:, 1:] // 2, stacks[:, 1:])
        leaves = {key: stacks[:, :-1], ("next", *key): following, ("next", "done"): done}
        batch = n_step_transitions(
            TensorDict(leaves, [2, 7]), n=n, gamma=1, rewards=[], segment_length=7
        )
        buffer.extend(items := batch.reshape(-1, *item).clone())
        written += items.unbind(0)
        size = len(storage)
        newest = torch.arange(len(written) - size, len(written)) % storage.max_size
        assert (storage[newest] == torch.stack(written[-size:]).exclude("index")).all()
    assert storage.state_dict()["columns"][key].shape[-1] == 1


def test_a_new_item_gets_the_highest_priority_ever_seen():
    sampler = PriorityTreeSampler(alpha=1.0, beta=1.0)
    sampler.update_priority(torch.arange(2), torch.tensor([8.0, 1.0]))
    sampler.update_priority(torch.arange(2), torch.tensor([1.0, 1.0]))
    sampler.mark_update(torch.tensor([2]))
    assert sampler.get_probabilities().tolist() == pytest.approx([0.1, 0.1, 0.8], abs=1e-5)
