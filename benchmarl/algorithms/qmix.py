"""QMIX (Rashid et al. 2018): Q_tot is a monotonic function of the agents' Q-values.

Hypernetworks compute the mixer's non-negative weights from the task's global state or, if there is
none, from all observations of the group. The loss, and its departures from the paper, are in
`mixing.py`.
"""

from dataclasses import dataclass
from typing import Any

from tensordict.nn import TensorDictModule, TensorDictSequential

from benchmarl.algorithms.common import Algorithm, ExperimentView
from benchmarl.algorithms.components.mixers import hypernet_size_option, mixer_size_option
from benchmarl.algorithms.mixing import MIXER_STATE, Mixing, build_state_and_mixer
from benchmarl.algorithms.q import QConfig, QFields


@dataclass(eq=False, repr=False)
class _MixerFields:
    """QMIX's own field. As a separate base it comes first among the arguments, as in BenchMARL."""

    mixing_embed_dim: int = mixer_size_option()


@dataclass(eq=False, repr=False)
class QmixFields(QFields, _MixerFields):
    """The hyperparameters of QMIX: the size of the mixer, and those of Q-learning."""

    hypernet_hidden_dim: int | None = hypernet_size_option(None)


class Qmix(Mixing, QmixFields):
    """QMIX. It has the fields of `QmixConfig` as arguments and attributes."""

    def __init__(self, *args: Any, experiment: ExperimentView, **fields: Any):
        super().__init__(experiment=experiment)
        QmixFields.__init__(self, *args, **fields)

    def get_mixer(self, group: str) -> TensorDictModule:
        """Build the monotonic mixing network, conditioned on the flattened state."""
        state, mixer = build_state_and_mixer(
            self, group, size=self.mixing_embed_dim, hypernet_size=self.hypernet_hidden_dim
        )
        inputs = [(group, "chosen_action_value"), MIXER_STATE]
        return TensorDictSequential(state, TensorDictModule(mixer, inputs, ["chosen_action_value"]))


@dataclass
class QmixConfig(QConfig, QmixFields):
    """The config of `Qmix` (`algorithm=qmix`)."""

    @staticmethod
    def associated_class() -> type[Algorithm]:
        return Qmix
