"""A minibatch is divided among ranks only if the shares' gradients add up to its own."""

import contextlib
import functools

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.nn import functional as F

from benchmarl.algorithms import MappoConfig
from benchmarl.algorithms.loss_utils import masked_mean, share_denominators
from benchmarl.collective import sum_in_order
from benchmarl.distributed.division import MAX_ANALYSES_IN_ITERATION, DivisionPlanner
from benchmarl.environments import from_pettingzoo
from benchmarl.models import GruConfig
from benchmarl.progress import Progress
from benchmarl.tensordict_utils import Minibatch
from support.env_toys import ComeAndGo
from support.helpers import LEARNERS, tiny
from support.tiers import parametrize_tiered


class Loss(nn.Module):
    """A user's loss, which is `reduce(self, each sample's error, mask)`."""

    def __init__(self, reduce):
        super().__init__()
        self.reduce, self.layer, self.norm = reduce, nn.Linear(3, 2), nn.BatchNorm1d(2)
        self.register_buffer("average", torch.zeros(()))
        self.calls, self.is_standardized = 0, False

    def forward(self, data):
        return TensorDict(loss=self.reduce(self, self.layer(data["x"]).square(), data["mask"]))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with contextlib.closing(tiny("games/matrix", "vdn", save_folder=folder)) as experiment:
        yield experiment


@pytest.fixture
def plan(run, monkeypatch):
    """Return a function that gives a loss, its minibatch, and a function that plans it."""

    def prepare(reduce, progress=None):
        progress = progress or Progress()
        torch.manual_seed(0)
        (learner,), loss = run.learners.values(), Loss(reduce)
        gradients = learner.update.eager_gradients
        monkeypatch.setattr(gradients, "module", loss)
        monkeypatch.setattr(gradients, "_optimizers", {"loss": torch.optim.SGD(loss.parameters())})
        data = TensorDict(x=torch.randn(40, 3), mask=torch.arange(40) > 2, batch_size=[40])
        monkeypatch.setattr(learner.compiler, "extra_state", {})
        planner = DivisionPlanner(
            learner.group, learner.algorithm, gradients, progress, learner.compiler
        )
        return loss, data, functools.partial(planner.plan, Minibatch(data, torch.arange(40)))

    return prepare


ADDITIVE = {
    "mean": lambda self, x, mask: x.mean(),
    "mean, then sum": lambda self, x, mask: x.mean(0).sum(),
    "combination": lambda self, x, mask: (
        2 * x.mean() - x.sqrt().mean() / 3 + self.layer.bias.norm()
    ),
    "mse": lambda self, x, mask: F.mse_loss(x, torch.ones_like(x)),
    "softmax": lambda self, x, mask: x.softmax(-1)[:, 0].mean(),
    "layer norm": lambda self, x, mask: F.layer_norm(x, [2]).exp().mean(),
    "image": lambda self, x, mask: F.max_pool2d(
        F.conv2d(F.pad(x[:, None, None], (1, 1, 1, 1)), torch.ones(1, 1, 2, 2)), 2
    ).mean(),
    "masked": lambda self, x, mask: masked_mean(x, mask),
    "masked and plain": lambda self, x, mask: (
        masked_mean(x, mask) + masked_mean(x, ~mask) + x.mean()
    ),
    "weighted": lambda self, x, mask: masked_mean(x, mask, x[:, 0].detach()),
}


@pytest.mark.parametrize("name", ADDITIVE)
def test_a_loss_of_means_is_divided_and_its_shares_add_up(plan, name):
    loss, data, get_division = plan(ADDITIVE[name])
    division, totals = get_division(), []
    assert division.obstacle is None
    with share_denominators(lambda numerator, total: totals.append(total / 2) or numerator):
        loss(data)
    assert len(totals) == division.n_denominators

    def compute_share(share):
        remaining = iter(totals)
        with share_denominators(lambda numerator, _: numerator / next(remaining)):
            return loss(share)["loss"]

    torch.testing.assert_close(sum(map(compute_share, data.chunk(2))) / 2, loss(data)["loss"])


def count_calls(self, x, mask):
    self.calls += 1
    return x.mean()


def track_average(self, x, mask):
    self.average.lerp_(x.detach().mean(), 0.1)
    return x.mean()


def write_into_view(self, x, mask):
    terms = torch.zeros(2)
    terms[0] = x.max()
    return terms.sum()


def scale_by_first_call(self, x, mask):
    if not hasattr(self, "scale"):
        self.scale = x.detach().std()
    return (x / self.scale).mean()


def branch_on_data(self, x, mask):
    return x.mean() if mask.any() else x.mean() * 0


class NormalizeGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient / gradient.norm()


def clip_by_hook(self, x, mask):
    x.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return x.mean()


def penalize_gradient(self, x, mask):
    (gradient,) = torch.autograd.grad(F.mse_loss(x, torch.ones_like(x)), x, create_graph=True)
    return gradient.square().mean()


NOT_ADDITIVE = {
    "sum": (lambda self, x, mask: x.sum(), "not a mean"),
    "own masked mean": (lambda self, x, mask: (x[:, 0] * mask).sum() / mask.sum(), "a sum over"),
    "selection": (lambda self, x, mask: x[mask].mean(), "`index` works across"),
    "standardized": (lambda self, x, mask: (x - x.mean()).square().mean(), "a statistic"),
    "root of mean": (lambda self, x, mask: x.mean().sqrt(), "not linear"),
    "product of means": (lambda self, x, mask: x.mean() * x.mean().detach(), "not linear"),
    "maximum": (lambda self, x, mask: x.max(), "`max` works across"),
    "softmax over samples": (lambda self, x, mask: (x.softmax(0) * x).mean(), "works across"),
    "neighbors": (lambda self, x, mask: (x * x.roll(1, 0)).mean(), "`roll` works across"),
    "shuffled": (lambda self, x, mask: (x * x[torch.randperm(len(x))]).mean(), "`index`"),
    "first half": (lambda self, x, mask: x[: len(x) // 2].mean(), "`slice` works across"),
    "first 32": (lambda self, x, mask: x[:32].mean(), "`slice` works across"),
    "chunks": (lambda self, x, mask: sum(c.mean() for c in x.split(32)), "`split` works across"),
    "number of chunks": (lambda self, x, mask: x.mean() * (1 + len(x) // 32), "number of samples"),
    "position": (lambda self, x, mask: (x.T * torch.arange(len(x))).mean(), "number of samples"),
    "layer norm": (lambda self, x, mask: F.layer_norm(x, x.shape).exp().mean(), "layer_norm`"),
    "smoothed": (lambda self, x, mask: F.avg_pool1d(x.T, 3, 1, 1).square().mean(), "avg_pool2d`"),
    "shifted": (lambda self, x, mask: (x * F.pad(x, (0, 0, 1, -1))).mean(), "pad_nd`"),
    "orthogonal": (lambda self, x, mask: torch.linalg.qr(x).Q.abs().mean(), "`linalg_qr`"),
    "given as a number": (
        lambda self, x, mask: F.huber_loss(x, x * 0, delta=x.detach().std()),
        "Python reads",
    ),
    "gradient of a mean": (penalize_gradient, "`mse_loss_backward`"),
    "own backward": (lambda self, x, mask: NormalizeGradient.apply(x).mean(), "autograd.Function"),
    "hook": (clip_by_hook, "a hook"),
    "contrastive": (lambda self, x, mask: (x @ x.T).mean(), "pairs the samples"),
    "batch size": (lambda self, x, mask: x.mean() / len(x), "the number of samples"),
    "batch norm": (lambda self, x, mask: self.norm(x).exp().mean(), "batch norm|stored tensor"),
    "shared noise": (lambda self, x, mask: (x * torch.rand(())).mean(), "share a random number"),
    "random mask": (lambda self, x, mask: masked_mean(x, torch.rand(len(x)) > 0.5), "is random"),
    "learned weights": (lambda self, x, mask: masked_mean(x, mask, x[:, 0]), "are learned"),
    "read as a number": (lambda self, x, mask: x.mean() / x.std().item(), "Python reads"),
    "branch": (branch_on_data, "Python reads"),
    "first call": (scale_by_first_call, "`std` works across"),
    "view": (write_into_view, "`max` works across"),
    "counter": (count_calls, "changes a Python value"),
    "running average": (track_average, "changes a stored tensor"),
}


@pytest.mark.parametrize("name", NOT_ADDITIVE)
def test_any_other_loss_is_left_whole_and_unchanged(plan, name):
    reduce, reason = NOT_ADDITIVE[name]
    loss, _, get_division = plan(reduce)
    random_state = torch.get_rng_state()
    assert any(each in get_division().obstacle for each in reason.split("|"))
    assert (loss.calls, loss.average, loss.norm.num_batches_tracked) == (0, 0, 0)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("owner", ["weight", "module"])
def test_a_loss_whose_layer_has_a_backward_hook_is_left_whole(plan, owner):
    loss, _, get_division = plan(lambda self, x, mask: self.norm(x).mean())
    loss.norm.eval()
    if owner == "weight":
        loss.norm.weight.register_hook(torch.sign)
    else:
        loss.norm.register_full_backward_hook(lambda module, given, _: (given[0].sign(),))
    assert "a hook" in get_division().obstacle


def test_a_loss_is_analyzed_again_when_a_value_that_it_reads_changes(plan):
    def reduce(self, x, mask):
        return (x / x.std() if self.is_standardized else x).mean()

    loss, _, get_division = plan(reduce)
    assert get_division().obstacle is None
    loss.is_standardized = True
    assert "`std` works across the samples (test_division.py:" in get_division().obstacle


def test_a_loss_that_changes_with_every_update_is_left_whole_from_the_next_iteration(plan):
    progress = Progress()
    loss, _, get_division = plan(lambda self, x, mask: x.mean() * self.calls, progress)
    for loss.calls in range(MAX_ANALYSES_IN_ITERATION + 1):
        assert get_division().obstacle is None
    progress.n_iters_performed += 1
    assert "keeps changing" in get_division().obstacle


@parametrize_tiered("algorithm", [*LEARNERS, "gru"], fast=["mappo"])
def test_every_built_in_loss_is_divided_with_absent_agents(algorithm):
    is_continuous = algorithm in ("maddpg", "iddpg", "matd3", "facmac")
    task = from_pettingzoo(functools.partial(ComeAndGo, continuous=is_continuous))
    model = GruConfig(hidden_size=4, mlp_num_cells=[4]) if algorithm == "gru" else None
    config = MappoConfig(target_kl=1) if algorithm in ("mappo", "gru") else algorithm
    with contextlib.closing(tiny(task, config, model=model, evaluation=False)) as run:
        run.step()
        learner = run.learners["agent"]
        gradients = learner.update.eager_gradients
        planner = DivisionPlanner(
            "agent", learner.algorithm, gradients, Progress(), learner.compiler
        )
        learner.minibatches.start_round()
        division = planner.plan(next(learner.minibatches))
    assert division.obstacle is None
    assert division.n_denominators > 0


def test_the_ranks_are_summed_in_their_order():
    assert sum_in_order(torch.tensor([[1e8, 1.0], [-1e8, 1e8], [1.0, -1e8]])).tolist() == [1, 0]
