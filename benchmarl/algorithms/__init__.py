"""Learning algorithms: one implementation a family, and a config for each member."""

from benchmarl.algorithms.common import Algorithm, AlgorithmConfig
from benchmarl.algorithms.ippo import Ippo, IppoConfig
from benchmarl.algorithms.mappo import Mappo, MappoConfig

__all__ = [
    "Algorithm",
    "AlgorithmConfig",
    "Ippo",
    "IppoConfig",
    "Mappo",
    "MappoConfig",
    "algorithm_config_registry",
    "classes",
]

classes = ["Ippo", "IppoConfig", "Mappo", "MappoConfig"]

algorithm_config_registry: dict[str, type[AlgorithmConfig]] = {
    "mappo": MappoConfig,
    "ippo": IppoConfig,
}
