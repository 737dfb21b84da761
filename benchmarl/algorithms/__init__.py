"""The learning algorithms, and `Algorithm` and `AlgorithmConfig` to derive new ones from.

Each family's loss is written out in one file: `ppo.py`, `a2c.py`, `coma.py`, `sac.py`, `ddpg.py`,
`iql.py`, and `mixing.py` for VDN, QMIX and QPLEX. A member's file, such as `mappo.py`, chooses the
critic or the mixer. An `Extension` adds a loss or a reward to any of them.
"""

from benchmarl.algorithms.bc import Bc, BcConfig
from benchmarl.algorithms.coma import Coma, ComaConfig
from benchmarl.algorithms.common import Algorithm, AlgorithmConfig
from benchmarl.algorithms.ensemble import EnsembleAlgorithm, EnsembleAlgorithmConfig
from benchmarl.algorithms.extension import Extension
from benchmarl.algorithms.facmac import Facmac, FacmacConfig
from benchmarl.algorithms.happo import Happo, HappoConfig
from benchmarl.algorithms.hasac import Hasac, HasacConfig
from benchmarl.algorithms.ia2c import Ia2c, Ia2cConfig
from benchmarl.algorithms.iddpg import Iddpg, IddpgConfig
from benchmarl.algorithms.ippo import Ippo, IppoConfig
from benchmarl.algorithms.iql import Iql, IqlConfig
from benchmarl.algorithms.iqn import Iqn, IqnConfig
from benchmarl.algorithms.isac import Isac, IsacConfig
from benchmarl.algorithms.maa2c import Maa2c, Maa2cConfig
from benchmarl.algorithms.maddpg import Maddpg, MaddpgConfig
from benchmarl.algorithms.mappo import Mappo, MappoConfig
from benchmarl.algorithms.mappo_lagrangian import MappoLagrangian, MappoLagrangianConfig
from benchmarl.algorithms.masac import Masac, MasacConfig
from benchmarl.algorithms.mat import Mat, MatConfig
from benchmarl.algorithms.matd3 import Matd3, Matd3Config
from benchmarl.algorithms.pqn_vdn import PqnVdn, PqnVdnConfig
from benchmarl.algorithms.qmix import Qmix, QmixConfig
from benchmarl.algorithms.qplex import Qplex, QplexConfig
from benchmarl.algorithms.rainbow import Rainbow, RainbowConfig
from benchmarl.algorithms.sable import Sable, SableConfig
from benchmarl.algorithms.vdn import Vdn, VdnConfig
from benchmarl.algorithms.wqmix import Wqmix, WqmixConfig

__all__ = [
    "Algorithm",
    "AlgorithmConfig",
    "Bc",
    "BcConfig",
    "Coma",
    "ComaConfig",
    "EnsembleAlgorithm",
    "EnsembleAlgorithmConfig",
    "Extension",
    "Facmac",
    "FacmacConfig",
    "Happo",
    "HappoConfig",
    "Hasac",
    "HasacConfig",
    "Ia2c",
    "Ia2cConfig",
    "Iddpg",
    "IddpgConfig",
    "Ippo",
    "IppoConfig",
    "Iql",
    "IqlConfig",
    "Iqn",
    "IqnConfig",
    "Isac",
    "IsacConfig",
    "Maa2c",
    "Maa2cConfig",
    "Maddpg",
    "MaddpgConfig",
    "Mappo",
    "MappoConfig",
    "MappoLagrangian",
    "MappoLagrangianConfig",
    "Masac",
    "MasacConfig",
    "Mat",
    "MatConfig",
    "Matd3",
    "Matd3Config",
    "PqnVdn",
    "PqnVdnConfig",
    "Qmix",
    "QmixConfig",
    "Qplex",
    "QplexConfig",
    "Rainbow",
    "RainbowConfig",
    "Sable",
    "SableConfig",
    "Vdn",
    "VdnConfig",
    "Wqmix",
    "WqmixConfig",
    "algorithm_config_registry",
    "classes",
]

# The configs by the name that `algorithm=` takes. Add your own to use it from the command line.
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
    "mappo_lagrangian": MappoLagrangianConfig,
    "ia2c": Ia2cConfig,
    "maa2c": Maa2cConfig,
    "happo": HappoConfig,
    "mat": MatConfig,
    "matd3": Matd3Config,
    "qplex": QplexConfig,
    "pqn_vdn": PqnVdnConfig,
    "rainbow": RainbowConfig,
    "iqn": IqnConfig,
    "coma": ComaConfig,
    "wqmix": WqmixConfig,
    "facmac": FacmacConfig,
    "hasac": HasacConfig,
    "sable": SableConfig,
}

# The names of the concrete algorithms and their configs, as BenchMARL lists them.
classes = [n for n in __all__ if n[0].isupper() and not n.startswith(("Algorithm", "Extension"))]
