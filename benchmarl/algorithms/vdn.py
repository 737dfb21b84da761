"""VDN (Sunehag et al. 2018): the team's value is the sum of its agents'."""

from dataclasses import dataclass

from tensordict.nn import TensorDictModule
from torchrl.modules import VDNMixer

from benchmarl.algorithms.common import Algorithm
from benchmarl.algorithms.mixing import Mixing
from benchmarl.algorithms.q import QConfig


class Vdn(Mixing):
    def get_mixer(self, group: str) -> TensorDictModule:
        mixer = VDNMixer(n_agents=len(self.group_map[group]), device=self.device)
        return TensorDictModule(mixer, [(group, "chosen_action_value")], ["chosen_action_value"])


@dataclass
class VdnConfig(QConfig):
    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Vdn
