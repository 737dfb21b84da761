"""All four from a Hydra script of your own: `python my_run.py seed=1`. See conf/my_run.yaml."""

import hydra
import my_algorithm  # noqa: F401  Each of these adds itself to a registry.
import my_model  # noqa: F401
import my_task  # noqa: F401
from hydra.core.hydra_config import HydraConfig

from benchmarl.hydra_config import load_experiment_from_hydra


@hydra.main(version_base=None, config_path="conf", config_name="my_run")
def main(cfg):
    load_experiment_from_hydra(cfg, HydraConfig.get().runtime.choices["task"]).run()


if __name__ == "__main__":
    main()
