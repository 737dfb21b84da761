"""Small models and settings for the tests of loaded, exported and opponent policies."""

from torch import nn

from benchmarl.environments import VmasTask
from benchmarl.models import (
    CnnConfig,
    CommunicationConfig,
    DeepsetsConfig,
    GnnConfig,
    GruConfig,
    LstmConfig,
    MlpConfig,
    SequenceModelConfig,
    TransformerConfig,
)
from support.helpers import trained
from support.peer_runs import Images, Sets

GRU = GruConfig(4, mlp_num_cells=[4])
MODELS = {
    "mlp": MlpConfig([8]),
    "gru": GRU,
    "lstm": LstmConfig(4, n_layers=2, mlp_num_cells=[4]),
    "cnn": CnnConfig([2], 2, mlp_num_cells=[4]),
    "deepsets": DeepsetsConfig("sum", 4, [4], global_nn_num_cells=[4]),
    "gnn": GnnConfig(),
    "transformer": TransformerConfig(8, 2),
    "communication": CommunicationConfig(hidden_size=8, encoder_num_cells=[]),
    "sequence": SequenceModelConfig([MlpConfig([4]), GRU], [4]),
}
# Every option that changes what a policy's networks observe.
EVERYTHING = {"normalize_observations": True, "observe_agent_id": True, "observe_last_action": True}


def run_with(algorithm, model, **settings):
    """Train one of `MODELS` briefly, on a task whose observations suit it."""
    kind = {"cnn": Images, "deepsets": Sets, "transformer": Sets}.get(model)
    task = kind and kind("BALANCE", VmasTask.BALANCE.get_from_yaml().config | {"max_steps": 8})
    # A counterfactual critic refuses a model that passes an agent its own action.
    needs_own_critic = algorithm in ("coma", "hasac") and MODELS[model].joins_agents
    settings = {
        "max_n_iters": 2,
        "critic": MODELS["mlp" if needs_own_critic else model],
        **settings,
    }
    return trained(task or "balance", algorithm, model=MODELS[model], **settings)


class Branching(nn.Tanh):
    """An activation that branches on its input's values."""

    def forward(self, x):
        return x.tanh() if x.sum() > 0 else -x
