"""The transformer's invariances, its masks, and its transfer to other numbers of entities."""

import numpy as np
import pytest
import torch
from torchrl.data import Composite, Unbounded

from benchmarl.algorithms import IppoConfig
from benchmarl.environments import from_gymnasium, from_pettingzoo
from benchmarl.errors import ConfigError
from benchmarl.evaluation.check_task import inspect_task
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models import TransformerConfig
from support.env_toys import ComeAndGo, Nearest, box
from support.helpers import assert_same, outcome, tiny, trained
from support.tiers import parametrize_tiered

SMALL = {"hidden_size": 8, "n_heads": 2}


def build_model(food=4, agents=3, *, centralised=False, shared=True, **fields):
    shapes = {"pos": (2,), "speed": (1,), "food": (food, 3), "food_pos": (food, 2)}
    shapes |= {"food_mask": (food,), "wall_pos": (2, 2)}
    inputs = Composite({name: Unbounded(shape) for name, shape in shapes.items()})
    inputs, outputs = Composite(g=inputs.expand(agents)), Composite(out=Unbounded(5))
    outputs = outputs if centralised and shared else Composite(g=outputs.expand(agents))
    config = TransformerConfig(**SMALL, relative_positions=True, **fields)
    model = config.get_model(inputs, outputs, "g", True, agents, centralised, shared, "cpu", None)
    torch.manual_seed(0)
    data = inputs.rand([7])
    data["g", "food_mask"] = (torch.arange(food) < 3).expand(7, agents, food)
    return model, data


def output(model, data, **changes):
    data = data.clone()
    data["g"].update({name: change(data["g", name]) for name, change in changes.items()})
    return model(data)[model.out_key]


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("role", [{}, {"over_agents": True}, {"centralised": True}], ids=str)
def test_order_padding_and_a_common_shift_do_not_matter(role, shared):
    model, data = build_model(shared=shared, **role)
    plain = output(model, data)
    assert plain.shape == (7, *model.output_leaf_spec.shape)
    order = dict.fromkeys(("food", "food_pos", "food_mask"), lambda x: x[:, :, [3, 0, 2, 1]])
    padding = dict.fromkeys(
        ("food", "food_pos"), lambda x: x.index_fill(2, torch.tensor(3), torch.nan)
    )
    shift = dict.fromkeys(("pos", "food_pos", "wall_pos"), lambda x: x + 3)
    for changes in (order, padding, shift):
        torch.testing.assert_close(output(model, data, **changes), plain, atol=1e-5, rtol=0)
    for name in ("pos", "speed", "food", "food_pos", "wall_pos"):
        assert (output(model, data, **{name: lambda x: x + 1}) - plain).abs().max() > 1e-3


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("over_agents", [True, False])
def test_an_actor_attends_to_another_agent_only_if_asked_to_and_it_is_present(over_agents, shared):
    model, data = build_model(over_agents=over_agents, shared=shared)
    last = {"speed": lambda x: x + torch.tensor([[0], [0], [5]])}

    def heard():
        return not torch.equal(output(model, data)[:, :2], output(model, data, **last)[:, :2])

    assert heard() == over_agents
    data["g", "mask"] = torch.tensor([True, True, False]).expand(7, 3)
    assert not heard()


@pytest.mark.parametrize("centralised", [False, True])
def test_the_weights_suit_any_number_of_entities_and_agents(centralised):
    (few, data), (many, padded) = (
        build_model(3, centralised=centralised),
        build_model(9, centralised=centralised),
    )
    many.load_state_dict(few.state_dict())
    for name, value in data["g"].items():
        padded["g", name] = padded["g", name].clone()
        padded["g", name][:, :, : value.shape[2]] = value
    torch.testing.assert_close(output(many, padded), output(few, data))
    build_model(agents=6, centralised=centralised)[0].load_state_dict(few.state_dict())


def test_inputs_that_do_not_suit_are_named():
    for fields, message in [
        ({}, r"needs a set.*model\.over_agents=true"),
        ({"over_agents": True, "relative_positions": True}, "needs a vector 'pos'"),
        ({"n_heads": 5}, "does not divide"),
    ]:
        with pytest.raises(ConfigError, match=message):
            tiny(model=TransformerConfig(**fields))


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "continuous"), [("mappo", False), ("maddpg", True)])
def test_it_restores_as_actor_and_critic(algorithm, continuous):
    model = TransformerConfig(**SMALL, over_agents=True)
    whole, half = (
        trained(
            from_pettingzoo(ComeAndGo, continuous=continuous), algorithm, model=model, max_n_iters=n
        )
        for n in (4, 2)
    )
    Experiment.reload_from_file(half.folder_name, {"max_n_iters": 4}, factory=ComeAndGo).run()
    assert_same(outcome(whole.folder_name), outcome(half.folder_name))


@pytest.mark.slow
@parametrize_tiered(
    ("relative", "learns"),
    [(True, True), (False, False)],
    fast=[(True, True)],
    rest=pytest.mark.exhaustive,
)
def test_it_finds_the_nearest_food_among_more_than_it_was_trained_on(relative, learns):
    run = trained(
        from_gymnasium(Nearest),
        IppoConfig(normalize_advantages=True),
        model=TransformerConfig(32, 2, 1, relative_positions=relative),
        on_policy_n_envs_per_worker=128,
        on_policy_collected_frames_per_batch=1024,
        on_policy_minibatch_size=256,
        max_n_iters=30,
        lr=0.001,
        evaluation_task_overrides={"counts": [7]},
        evaluation_episodes=300,
        evaluation_interval=10**6,
        create_json=False,
    )
    success = run.results.last_evaluation.mean_return
    assert success > 0.85 if learns else success < 0.65


class Padded(Nearest):
    """Food has a size, which is 3 on average, and NaN where there is no food."""

    def __init__(self):
        super().__init__()
        self.observation_space["food"] = box(self.ROOM, 1)

    def reset(self, *, seed=None, options=None):
        seen, info = super().reset(seed=seed)
        sizes = np.where(seen["food_mask"], self.np_random.uniform(2, 4, self.ROOM), np.nan)
        seen["food"] = sizes[:, None].astype(np.float32)
        return seen, info


@pytest.mark.slow
def test_padding_is_no_fault_and_stays_out_of_the_normalizer():
    task = from_gymnasium(Padded)
    assert not inspect_task(task, ExperimentConfig()).faults
    with pytest.raises(ConfigError, match="Use TransformerConfig"):
        tiny(task)
    run = trained(task, model=TransformerConfig(), normalize_observations=True, evaluation=False)
    normaliser = run.learners["agent"].batches.observations
    moments = normaliser.moments[normaliser.keys.index(("agent", "observation", "food"))]
    assert moments.denormalize(torch.zeros(1)).item() == pytest.approx(3, abs=0.2)
