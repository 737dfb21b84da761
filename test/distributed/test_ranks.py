"""Two ranks are one run. Each tier's cases share one launch of torchrun."""

import contextlib
import functools
import re
from pathlib import Path

import pytest
import torch

from benchmarl.cli.commands import main
from benchmarl.data.offline import format
from benchmarl.experiment import Experiment
from support import rank_cases
from support.helpers import assert_same, newest_checkpoint, trained
from support.rank_cases import CASES, GRADIENTS, LEARNING, RESTORES, SAME_METHOD
from support.ranks import run_on_ranks
from support.tiers import parametrize_tiered

pytestmark = pytest.mark.slow

THREE = ("mappo", "masac", "qmix")
USUAL_GRADIENTS = [*THREE, *(f"{name}-masked" for name in THREE), "mappo-masked-compiled"]
USUAL_RESTORES = ["mappo", "masac-disk", "qmix-pettingzoo"]
USUAL_METHODS = [*THREE, "hand-written"]
EXHAUSTIVE = [
    *(f"same_method-{name}" for name in SAME_METHOD if name not in USUAL_METHODS),
    *(f"gradient-{name}" for name in GRADIENTS if name not in USUAL_GRADIENTS),
    *(f"restore-{name}" for name in RESTORES if name not in USUAL_RESTORES),
    *(f"learn-{name}" for name in LEARNING),
    "gradient-of-three",
]
tiered = functools.partial(parametrize_tiered, "name", rest=pytest.mark.exhaustive)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def on_ranks(folder):
    """Return a function that gives each rank's result of a case."""
    trained(algorithm="iql", max_n_iters=2, save_folder=folder, run_name="alone")

    @functools.cache
    def launch(is_exhaustive):
        names = [name for name in CASES if (name in EXHAUSTIVE) == is_exhaustive]
        return run_on_ranks(rank_cases.__name__, names, folder)

    return lambda name: launch(name in EXHAUSTIVE)(name)


def test_every_rank_gets_the_tensors_of_all(on_ranks):
    assert on_ranks("exchange") == [315, 315]


def test_ranks_agree_to_do_without_shared_memory_and_do_not_wait_forever(on_ranks):
    assert on_ranks("lose_shared_memory") == [[0, 1]] * 2


@pytest.mark.exhaustive
def test_three_ranks_exchange_tensors_and_have_the_gradient_of_one(tmp_path):
    names = "exchange", "gradient-of-three"
    exchanged, gradients = map(run_on_ranks(rank_cases.__name__, names, tmp_path, n_ranks=3), names)
    assert exchanged == [315] * 3
    assert max(each["error"] for each in gradients) < 1e-5
    assert gradients[0]["has_unequal_counts"]
    assert len({each["weights"] for each in gradients}) == 1


@tiered(GRADIENTS, fast=USUAL_GRADIENTS)
def test_the_gradient_equals_that_of_one_process_on_the_same_data(on_ranks, name):
    first, second = on_ranks(f"gradient-{name}")
    assert max(first["error"], second["error"]) < 1e-5
    assert first["weights"] == second["weights"]
    assert first["has_unequal_counts"] == ("masked" in name)
    assert first["noise"] is None or first["noise"] != second["noise"]
    if "compiled" in name:
        assert "The update of agent: compiled" in first["report"]
        assert "ran eagerly" not in first["report"]


@tiered(SAME_METHOD, fast=USUAL_METHODS)
def test_one_process_learns_the_same_weights_from_the_same_batches(on_ranks, folder, name):
    first, second = on_ranks(f"same_method-{name}")
    with contextlib.chdir(folder / f"same_method-{name}"):
        alone = CASES[f"same_method-{name}"]()
        learned = [torch.load(f"learned_on_{n}.pt", weights_only=True) for n in (2, 1)]
    torch.testing.assert_close(*learned, rtol=1e-5, atol=1e-5)
    assert first["n_updates"] == second["n_updates"] == alone["n_updates"]
    if name == "mappo":  # `target_kl` has ended some iterations, but not at once.
        assert 1 < min(alone["n_updates"]) < 12
    is_whole = name in ("hand-written", "batch-standardized")
    assert first["messages"].count("cannot be divided among the ranks") == is_whole


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", LEARNING)
def test_two_ranks_learn_as_one_does(on_ranks, name):
    together, _ = on_ranks(f"learn-{name}")
    alone = CASES[f"learn-{name}"]()
    print(f"{name}: {together} on two ranks, and {alone} on one")
    assert min(together) >= 0.95
    assert sum(together) / 3 == pytest.approx(sum(alone) / 3, abs=0.03)


def test_each_rank_steps_its_own_environments_and_all_see_every_episode(on_ranks, folder):
    starts = [[episode % 4, episode] for episode in range(8)]
    assert on_ranks("collect") == [{"own": 2, "different": 4, "starts": starts}] * 2
    (recording,) = (folder / "collect" / "episodes").iterdir()
    (part,) = recording.glob("training_*")
    assert format.open_part(part)[0] == [4 * 8]


def test_ranks_learn_from_recorded_episodes(on_ranks):
    first, second = on_ranks("learn_offline")
    assert first == second


def test_whole_episodes_of_different_lengths_are_joined(on_ranks):
    batch = {"ids": [0] * 3 + [1] * 5, "times": [1, 2, 3, 1, 2, 3, 4, 5], "frames": 8}
    assert on_ranks("whole_episodes") == [batch] * 2


@tiered(RESTORES, fast=USUAL_RESTORES)
def test_a_restored_run_has_the_bits_of_a_straight_one(on_ranks, folder, name):
    first_return, second_return = on_ranks(f"restore-{name}")
    assert first_return == second_return
    path = newest_checkpoint(folder / f"restore-{name}" / "resumed")
    assert len(torch.load(path, weights_only=True)["benchmarl"]["other_ranks"]) == 1


def test_one_process_continues_the_run_of_two_and_says_what_restarts(on_ranks, folder, capsys):
    on_ranks("restore-masac-disk")
    half = folder / "restore-masac-disk" / "half"
    saved = torch.load(newest_checkpoint(half), weights_only=True)
    run = Experiment.reload_from_file(half, {"run_name": "continued"})
    assert_same(dict(saved["loss_agents"]), dict(run.losses["agents"].state_dict()))
    assert len(run.replay_buffers["agents"]) == 24
    run.run()
    assert re.search("saved on 2 ranks.*on 1 rank.*episodes restart", capsys.readouterr().err)
    assert run.total_frames == 48
    assert "other_ranks" not in run.state_dict()["benchmarl"]


def test_no_episode_id_is_used_again_on_another_number_of_ranks(on_ranks, folder):
    largest, _ = on_ranks("save_after_episodes")
    saved = folder / "save_after_episodes" / "saved"
    with contextlib.closing(Experiment.reload_from_file(saved)) as run:
        assert run.collector.collect()["collector", "traj_ids"].min() > largest > 3


def test_an_iteration_has_the_same_bits_after_loading_the_state_from_before_it(on_ranks):
    for first, second in on_ranks("repeat_iteration"):
        assert first == second


def test_a_process_that_a_rank_starts_is_no_rank(on_ranks):
    assert on_ranks("start_child") == [["0", "1"]] * 2


def test_two_ranks_continue_the_run_of_one_process(on_ranks):
    first, second = on_ranks("continue_one_process")
    assert re.search("saved on 1 rank.*on 2 ranks.*episodes restart", first.pop("messages"))
    assert not second.pop("messages")
    assert first == second == {"stored": 24, "frames": 48}


def test_the_usual_commands_take_the_run(on_ranks, folder, capsys):
    on_ranks("restore-mappo")
    run = folder / "restore-mappo" / "straight"
    main(["evaluate", str(run)])
    printed = capsys.readouterr()
    assert "at 48 frames" in printed.out
    assert "ranks" not in printed.err.replace(str(run), "")
    main(["report", str(run), "--out", "report"])
    assert "mappo" in capsys.readouterr().out.lower()
    main(["export", str(run), "--format", "onnx", "--out", "robot"])
    assert Path("robot/agents.onnx").stat().st_size


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ("stop", {"frames": 24, "saved": [24], "ending": None}),
        ("save_checkpoint", {"frames": 48, "saved": [24, 48], "ending": None}),
        ("clock", {"frames": 48, "saved": [24, 36, 48], "ending": None}),
        ("signal", {"frames": 24, "saved": [24], "ending": "143"}),
    ],
)
def test_what_one_rank_decides_holds_for_all(on_ranks, action, expected):
    assert on_ranks(f"decide-{action}") == [expected] * 2


def test_drift_is_an_error_and_is_never_saved(on_ranks):
    for result in on_ranks("decide-drift"):
        assert "Ranks 0 and 1 have drifted apart" in result["ending"]
        assert result["saved"] == []


def test_a_gradient_that_is_not_finite_on_one_rank_stops_both_alike(on_ranks):
    first, second = on_ranks("diverge")
    assert first == second
    assert "loss_spoils_last_share" in first


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("envs", "on_policy_n_envs_per_worker is 3, .* 2 ranks. Use 2 or 4."),
        ("minibatch", "off_policy_train_batch_size is 7, .* Use 6 or 8."),
        ("sequences", r"is 18 \(in sequences of 6 steps\), .* Use 12 or 24."),
        ("seeds", "seed is 0 on rank 0, but 1 on rank 1"),
        ("gradients", "collect_with_grad"),
        ("vecnorm", "VecNormV2 would keep other statistics on each rank"),
    ],
)
def test_what_cannot_be_divided_is_refused(on_ranks, name, message):
    for error in on_ranks(f"refuse-{name}"):
        assert re.search(message, error)
