"""The networks of actors and critics, and `Model` and `ModelConfig` to derive new ones from."""

from benchmarl.models.cnn import Cnn, CnnConfig
from benchmarl.models.common import Model, ModelConfig
from benchmarl.models.communication import Communication, CommunicationConfig
from benchmarl.models.deepsets import Deepsets, DeepsetsConfig
from benchmarl.models.ensemble import EnsembleModelConfig
from benchmarl.models.gnn import Gnn, GnnConfig
from benchmarl.models.gru import Gru, GruConfig
from benchmarl.models.lstm import Lstm, LstmConfig
from benchmarl.models.mlp import Mlp, MlpConfig
from benchmarl.models.sequence import SequenceModel, SequenceModelConfig
from benchmarl.models.transformer import Transformer, TransformerConfig

__all__ = [
    "Cnn",
    "CnnConfig",
    "Communication",
    "CommunicationConfig",
    "Deepsets",
    "DeepsetsConfig",
    "EnsembleModelConfig",
    "Gnn",
    "GnnConfig",
    "Gru",
    "GruConfig",
    "Lstm",
    "LstmConfig",
    "Mlp",
    "MlpConfig",
    "Model",
    "ModelConfig",
    "SequenceModel",
    "SequenceModelConfig",
    "Transformer",
    "TransformerConfig",
    "classes",
    "model_config_registry",
]

# The configs by the `name` in a model's YAML. Add your own to use it from the command line.
model_config_registry: dict[str, type[ModelConfig]] = {
    "mlp": MlpConfig,
    "gnn": GnnConfig,
    "cnn": CnnConfig,
    "deepsets": DeepsetsConfig,
    "gru": GruConfig,
    "lstm": LstmConfig,
    "transformer": TransformerConfig,
    "communication": CommunicationConfig,
}

# The names of the concrete models and their configs, as BenchMARL lists them.
classes = [name for name in __all__ if name[0].isupper() and not name.startswith("Model")]
