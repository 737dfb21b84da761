"""One update is loss, backward pass, clipping, optimizer step and targets, in that order."""

import copy

import pytest
import torch

from benchmarl.training.optimizers import ReplayedStep
from support.helpers import tiny, weights


def prepare(algorithm, **config):
    """Return a learner with a batch in its buffer, and one minibatch of that batch."""
    run = tiny("games/bandit", algorithm, evaluation=False, **config)
    batch, learner = run.collector.collect(), run.learners["agents"]
    learner.store(batch)
    learner.minibatches.start_round()
    return learner, next(learner.minibatches)


def list_parameters(learner):
    (optimizer,) = learner.optimizers.values()
    return optimizer.param_groups[0]["params"]


@pytest.mark.parametrize("by_norm", [True, False])
def test_an_update_descends_along_the_clipped_gradient_and_then_moves_the_targets(by_norm):
    settings = {"optimizer_class": torch.optim.SGD, "lr": 0.5, "polyak_tau": 0.25}
    learner, minibatch = prepare("iql", clip_grad_val=0.01, clip_grad_norm=by_norm, **settings)
    parameters = list_parameters(learner)
    gradients = torch.autograd.grad(learner.loss(minibatch.gather())["loss"], parameters)
    norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
    assert norm > 0.1
    clipped = [g * 0.01 / norm if by_norm else g.clamp(-0.01, 0.01) for g in gradients]
    expected = [p.detach() - 0.5 * g for p, g in zip(parameters, clipped, strict=True)]
    old_targets = learner.loss.target_value_network_params.clone()

    result = learner.update(minibatch)

    torch.testing.assert_close([p.detach() for p in parameters], expected)
    torch.testing.assert_close(result.values["grad_norm_loss"], norm)
    for key, old in old_targets.items(True, True):
        online = learner.loss.value_network_params[key].detach()
        new = learner.loss.target_value_network_params[key]
        torch.testing.assert_close(new, 0.75 * old + 0.25 * online)


def test_an_iteration_has_one_update_for_each_minibatch_of_each_epoch():
    run = tiny("games/bandit", on_policy_minibatch_size=4, on_policy_n_minibatch_iters=5)
    values = run.learners["agents"].train(run.collector.collect(), None)
    assert {len(value) for value in values.values()} == {15}
    for optimizer in run.optimizers["agents"].values():
        assert {state["step"].item() for state in optimizer.state.values()} == {15}


def test_a_replayed_step_follows_the_buffers_and_runs_again_when_a_setting_changes():
    weight, gradient, calls = torch.zeros(1), torch.ones(1), []
    replay, buffers = ReplayedStep(), object()

    def run(rate):
        def step():
            calls.append(rate)
            weight.add_(gradient, alpha=rate)

        replay.run(step, buffers, [rate], lambda: True)

    for rate in (1.0, 1.0, 1.0):
        run(rate)
    gradient.fill_(10)
    run(1.0)
    assert (weight.item(), len(calls)) == (13, 2)
    run(2.0)
    assert (weight.item(), len(calls)) == (33, 3)


def test_a_learners_state_is_a_copy():
    learner, minibatch = prepare("iql")
    state = learner.state_dict()
    before = copy.deepcopy(state["loss"])
    learner.update(minibatch)
    tensors = [name for name, value in before.items() if torch.is_tensor(value)]
    assert all(torch.equal(before[name], state["loss"][name]) for name in tensors)
    assert not all(torch.equal(before[name], learner.loss.state_dict()[name]) for name in tensors)


class RebindsData(torch.optim.Optimizer):
    """Gradient descent, in the style of older optimizers, which assign `p.data`."""

    def __init__(self, params, lr, **_):
        super().__init__(params, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.data = p.data - group["lr"] * p.grad


def test_a_compiled_update_follows_an_optimizer_that_gives_the_weights_new_storage():
    def train(compile):
        settings = {"optimizer_class": RebindsData, "lr": 0.1, "off_policy_n_optimizer_steps": 4}
        run = tiny("games/bandit", "iql", compile=compile, polyak_tau=0.5, **settings)
        run.step()
        loss = run.losses["agents"]
        return weights(run), dict(loss.target_value_network_params.items(True, True))

    torch.testing.assert_close(train("always"), train("never"), rtol=1e-4, atol=1e-5)


def test_a_gradient_within_the_limit_is_not_scaled():
    learner, minibatch = prepare("iql", clip_grad_val=1e6)
    expected = torch.autograd.grad(
        learner.loss(minibatch.gather())["loss"], list_parameters(learner)
    )
    result = learner.update.eager_gradients(minibatch.gather())
    torch.testing.assert_close(result.gradients, expected)
