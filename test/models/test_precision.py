"""With `experiment.precision=bfloat16`, only the models' products are rounded."""

import pytest
import torch

from benchmarl.compilation.lanes.library import library
from benchmarl.models import GruConfig, MlpConfig
from support.helpers import assert_same, outcome, tiny, trained
from support.tiers import parametrize_tiered

MODELS = {"mlp": MlpConfig([32, 32]), "gru": GruConfig(32, mlp_num_cells=[32])}


@parametrize_tiered("mode", ["never", "always"], fast=["never"])
@parametrize_tiered(
    ("algorithm", "model"),
    [("mappo", "mlp"), ("mappo", "gru"), ("masac", "mlp"), ("qmix", "mlp")],
    fast=[("mappo", "gru")],
)
def test_gradients_are_rounded_while_the_rest_stays_float32_and_restores(
    algorithm, model, mode, monkeypatch
):
    monkeypatch.setattr(library(), "has_bfloat16", True)  # Any processor can emulate it.
    settings = {"model": MODELS[model], "compile": mode, "precision": "bfloat16", "lr": 1e-4}
    straight, half = (
        trained("simple_spread", algorithm, max_n_iters=n, **settings) for n in (4, 2)
    )
    trained("simple_spread", algorithm, restore_file=half.folder_name, **settings)
    assert_same(outcome(straight.folder_name), outcome(half.folder_name))
    assert {p.dtype for p in straight.policy.parameters()} == {torch.float32}
    assert torch.bfloat16 not in {v.dtype for v in straight.collector.collect().values(True, True)}

    learner = straight.learners["agents"]
    assert learner.compiler.active == (mode == "always")
    minibatch = next(learner.minibatches)
    with torch.random.fork_rng():
        rounded = torch.cat(
            [g.flatten() for g in learner.update.compute_gradients(minibatch).gradients]
        )
    straight.config.precision = "float32"
    exact = torch.cat(
        [g.flatten() for g in learner.update.eager_gradients(minibatch.gather()).gradients]
    )
    assert 1e-5 < (rounded - exact).norm() / exact.norm() < 0.05


@pytest.mark.parametrize("is_fast", [True, False])
def test_a_processor_without_it_is_named(is_fast, monkeypatch, recwarn):
    features = {**torch.cpu.get_capabilities(), "avx512_bf16": is_fast}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    tiny(precision="bfloat16")
    assert any("no fast bfloat16" in str(warning.message) for warning in recwarn) != is_fast
