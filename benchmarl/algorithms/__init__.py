"""Learning algorithms: one implementation a family, and a config for each member."""

from benchmarl.algorithms.bc import Bc, BcConfig
from benchmarl.algorithms.common import Algorithm, AlgorithmConfig
from benchmarl.algorithms.ensemble import EnsembleAlgorithm, EnsembleAlgorithmConfig
from benchmarl.algorithms.iddpg import Iddpg, IddpgConfig
from benchmarl.algorithms.ippo import Ippo, IppoConfig
from benchmarl.algorithms.iql import Iql, IqlConfig
from benchmarl.algorithms.isac import Isac, IsacConfig
from benchmarl.algorithms.maddpg import Maddpg, MaddpgConfig
from benchmarl.algorithms.mappo import Mappo, MappoConfig
from benchmarl.algorithms.masac import Masac, MasacConfig
from benchmarl.algorithms.qmix import Qmix, QmixConfig
from benchmarl.algorithms.vdn import Vdn, VdnConfig

__all__ = [
    "Algorithm",
    "AlgorithmConfig",
    "Bc",
    "BcConfig",
    "EnsembleAlgorithm",
    "EnsembleAlgorithmConfig",
    "Iddpg",
    "IddpgConfig",
    "Ippo",
    "IppoConfig",
    "Iql",
    "IqlConfig",
    "Isac",
    "IsacConfig",
    "Maddpg",
    "MaddpgConfig",
    "Mappo",
    "MappoConfig",
    "Masac",
    "MasacConfig",
    "Qmix",
    "QmixConfig",
    "Vdn",
    "VdnConfig",
    "algorithm_config_registry",
    "classes",
]

algorithm_config_registry: dict[str, type[AlgorithmConfig]] = {
    "mappo": MappoConfig,
    "ippo": IppoConfig,
    "maddpg": MaddpgConfig,
    "iddpg": IddpgConfig,
    "masac": MasacConfig,
    "isac": IsacConfig,
    "qmix": QmixConfig,
    "vdn": VdnConfig,
    "iql": IqlConfig,
    "bc": BcConfig,
}

classes = [name for name in __all__ if name[0].isupper() and not name.startswith("Algorithm")]
