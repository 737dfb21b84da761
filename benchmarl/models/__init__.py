"""Networks for actors and critics."""

from benchmarl.models.common import Model, ModelConfig
from benchmarl.models.mlp import Mlp, MlpConfig

__all__ = ["Mlp", "MlpConfig", "Model", "ModelConfig", "classes", "model_config_registry"]

classes = ["Mlp", "MlpConfig"]

model_config_registry: dict[str, type[ModelConfig]] = {"mlp": MlpConfig}
