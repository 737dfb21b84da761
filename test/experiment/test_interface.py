"""The names, fields and defaults that programs written for BenchMARL 1.5.2 rely on."""

import dataclasses
import importlib
from dataclasses import MISSING

import pytest
import yaml
from torch import nn
from torchrl import objectives

from benchmarl import algorithms, models
from benchmarl.algorithms import Mappo, MappoConfig
from benchmarl.environments import VmasClass
from benchmarl.errors import ConfigError
from benchmarl.experiment import ExperimentConfig
from benchmarl.formatting import to_snake_case
from benchmarl.models import MlpConfig
from support.helpers import scalars, tiny, trained

ALGORITHMS = ["Mappo", "Ippo", "Maddpg", "Iddpg", "Masac", "Isac", "Qmix", "Vdn", "Iql", "Bc"]
ALGORITHMS += ["MappoLagrangian"]
ALGORITHMS += ["Ia2c", "Maa2c", "Happo", "Mat", "Matd3", "Qplex", "PqnVdn", "Rainbow", "Iqn"]
ALGORITHMS += ["Coma", "Wqmix", "Facmac", "Hasac", "Sable"]
MODELS = ["Mlp", "Gnn", "Cnn", "Deepsets", "Gru", "Lstm", "Transformer", "Communication"]
MODULES = {
    "experiment": "Experiment ExperimentConfig Callback",
    "experiment.experiment": "Experiment ExperimentConfig",
    "experiment.callback": "Callback CallbackNotifier",
    "experiment.logger": "Logger JsonWriter",
    "benchmark": "Benchmark",
    "benchmark.benchmark": "Benchmark",
    "algorithms": "Algorithm AlgorithmConfig EnsembleAlgorithm EnsembleAlgorithmConfig classes",
    "algorithms.common": "Algorithm AlgorithmConfig",
    "algorithms.ensemble": "EnsembleAlgorithm EnsembleAlgorithmConfig",
    "models": "Model ModelConfig SequenceModel SequenceModelConfig EnsembleModelConfig classes",
    "models.common": "Model ModelConfig SequenceModel SequenceModelConfig EnsembleModelConfig "
    "output_has_agent_dim parse_model_config",
    "environments": "Task TaskClass VmasTask VmasClass tasks task_config_registry "
    "_task_class_registry",
    "environments.common": "Task TaskClass",
    "environments.vmas.common": "VmasTask VmasClass",
    "environments.pettingzoo.common": "PettingZooTask PettingZooClass",
    "environments.magent.common": "MAgentTask MAgentClass",
    "environments.smacv2.common": "Smacv2Task Smacv2Class",
    "environments.meltingpot.common": "MeltingPotTask MeltingPotClass",
    "utils": "DEVICE_TYPING seed_everything local_seed",
    "run": "hydra_experiment",
    "hydra_config": "load_experiment_from_hydra load_task_config_from_hydra "
    "load_experiment_config_from_hydra load_algorithm_config_from_hydra "
    "load_model_config_from_hydra reload_experiment_from_file",
}

PPO = """share_param_critic=true clip_epsilon=0.2 entropy_coef=0.0 critic_coef=1.0
    loss_critic_type=l2 lmbda=0.9 scale_mapping=biased_softplus_1.0 use_tanh_normal=true
    minibatch_advantage=false"""
DDPG = "share_param_critic=true loss_function=l2 delay_value=true use_tanh_mapping=true"
SAC = """share_param_critic=true num_qvalue_nets=2 loss_function=l2 delay_qvalue=true
    target_entropy=auto discrete_target_entropy_weight=0.2 alpha_init=1.0 min_alpha= max_alpha=
    fixed_alpha=false scale_mapping=biased_softplus_1.0 use_tanh_normal=true"""
Q = "delay_value=true loss_function=l2"
RNN = """hidden_size=128 n_layers=1 bias=true dropout=0 compile=false mlp_num_cells=[256,256]
    mlp_layer_class=Linear mlp_activation_class=Tanh mlp_activation_kwargs= mlp_norm_class=
    mlp_norm_kwargs="""
# In the constructor's order. Further fields may follow.
FIELDS = {
    **dict.fromkeys(["Mappo", "Ippo"], PPO),
    **dict.fromkeys(["Maddpg", "Iddpg"], DDPG),
    **dict.fromkeys(["Vdn", "Iql"], Q),
    **dict.fromkeys(["Gru", "Lstm"], RNN),
    "Isac": SAC,
    "Masac": f"{SAC} coupled_discrete_values=true",
    "Qmix": f"mixing_embed_dim=32 {Q}",
    "Mlp": """num_cells=[256,256] layer_class=Linear activation_class=Tanh activation_kwargs=
        norm_class= norm_kwargs= num_feature_dims=1""",
    "Cnn": """cnn_num_cells=[32,32,32] cnn_kernel_sizes=3 cnn_strides=1 cnn_paddings=0
        cnn_activation_class=Tanh mlp_num_cells=[32] mlp_layer_class=Linear
        mlp_activation_class=Tanh cnn_activation_kwargs= cnn_norm_class= cnn_norm_kwargs=
        mlp_activation_kwargs= mlp_norm_class= mlp_norm_kwargs=""",
    "Gnn": """topology=full self_loops=false gnn_class=GraphConv gnn_kwargs={"aggr":"add"}
        position_key= pos_features=0 velocity_key= vel_features=0
        exclude_pos_from_node_features=false edge_radius=""",
    "Deepsets": """aggr=sum out_features_local_nn=256 local_nn_num_cells=[128,128]
        local_nn_activation_class=Tanh global_nn_num_cells=[256,256]
        global_nn_activation_class=Tanh""",
    "Experiment": """sampling_device=cpu train_device=cpu buffer_device=cpu share_policy_params=true
        prefer_continuous_actions=true collect_with_grad=false parallel_collection=false gamma=0.99
        lr=0.00005 adam_eps=0.000001 adam_extra_kwargs={} clip_grad_norm=true clip_grad_val=5
        soft_target_update=true polyak_tau=0.005 hard_target_update_frequency=5
        exploration_eps_init=0.8 exploration_eps_end=0.01 exploration_anneal_frames= max_n_iters=
        max_n_frames=3000000 on_policy_collected_frames_per_batch=6000
        on_policy_n_envs_per_worker=10 on_policy_n_minibatch_iters=45 on_policy_minibatch_size=400
        off_policy_collected_frames_per_batch=6000 off_policy_n_envs_per_worker=10
        off_policy_n_optimizer_steps=1000 off_policy_train_batch_size=128
        off_policy_memory_size=1000000 off_policy_init_random_frames=0
        off_policy_use_prioritized_replay_buffer=false off_policy_prb_alpha=0.6
        off_policy_prb_beta=0.4 evaluation=true render=true evaluation_interval=120000
        evaluation_episodes=10 evaluation_deterministic_actions=true evaluation_static=false
        loggers=[csv] project_name=benchmarl wandb_extra_kwargs={} create_json=true save_folder=
        restore_file= restore_map_location= checkpoint_interval=0 checkpoint_at_end=true
        keep_checkpoints_num=3 exclude_buffer_from_checkpoint=false""",
}
OF_PPO = (
    "loss_objective loss_critic",
    "loss_entropy entropy clip_fraction kl_approx ESS explained_variance",
)
OF_DDPG = (
    "loss_actor loss_value",
    "td_error pred_value target_value pred_value_max target_value_max",
)
OF_SAC = "loss_actor loss_qvalue loss_alpha", "alpha entropy"
# The loss, the optimizers' keys, the further metrics, and the builders.
TRAINING = {
    "mappo": ("ClipPPOLoss", *OF_PPO, "get_critic"),
    "ippo": ("ClipPPOLoss", *OF_PPO, "get_critic"),
    "maddpg": ("DDPGLoss", *OF_DDPG, "get_value_module"),
    "iddpg": ("DDPGLoss", *OF_DDPG, "get_value_module"),
    "masac": (
        "SACLoss",
        *OF_SAC,
        "get_continuous_value_module get_discrete_value_module_coupled "
        "get_discrete_value_module_decoupled",
    ),
    "isac": ("SACLoss", *OF_SAC, "get_continuous_value_module get_discrete_value_module"),
    "qmix": ("QMixerLoss", "loss", "", "get_mixer"),
    "vdn": ("QMixerLoss", "loss", "", "get_mixer"),
    "iql": ("DQNLoss", "loss", "", ""),
}


def lacking(thing, names):
    return [name for name in names.split() if not hasattr(thing, name)]


def test_every_name_is_in_its_modules():
    for module, names in MODULES.items():
        assert lacking(importlib.import_module(f"benchmarl.{module}"), names) == [], module
    for package, registry, names in (
        (algorithms, algorithms.algorithm_config_registry, ALGORITHMS),
        (models, models.model_config_registry, MODELS),
    ):
        keys = [to_snake_case(name) for name in names]
        assert list(registry) == keys
        for key, name in zip(keys, names, strict=True):
            module = importlib.import_module(f"{package.__name__}.{key}")
            assert lacking(module, f"{name} {name}Config") == []
            assert registry[key] is getattr(package, f"{name}Config")
            assert registry[key].associated_class() is getattr(package, name)
            assert {name, f"{name}Config"} <= set(package.classes)


@pytest.mark.parametrize("name", FIELDS)
def test_fields_have_their_order_and_defaults(name):
    registry = {**algorithms.algorithm_config_registry, **models.model_config_registry}
    config = registry.get(name.lower(), ExperimentConfig).get_from_yaml()
    pairs = (pair.split("=") for pair in FIELDS[name].split())
    expected = [(key, yaml.safe_load(value)) for key, value in pairs]
    positional = (field for field in dataclasses.fields(config) if not field.kw_only)
    found = [(field.name, getattr(config, field.name)) for field in positional]
    assert [(k, getattr(v, "__name__", v)) for k, v in found[: len(expected)]] == expected


@pytest.mark.parametrize("name", TRAINING)
def test_an_experiment_has_its_members_optimizers_and_metrics(name):
    loss, optimized, logged, builders = TRAINING[name]
    run = trained(algorithm=name, max_n_iters=1, checkpoint_at_end=False)
    members = """task algorithm_config model_config critic_model_config seed config callbacks name
        folder_name algorithm_name model_name critic_model_name environment_name task_name
        total_frames n_iters_performed total_time mean_return on_policy continuous_actions max_steps
        group_map observation_spec action_spec state_spec info_spec action_mask_spec train_group_map
        algorithm policy test_env env_func collector logger group_policies losses replay_buffers
        target_updaters optimizers"""
    attributes = """experiment experiment_config device buffer_device model_config
        critic_model_config on_policy group_map observation_spec action_spec state_spec
        action_mask_spec
        has_independent_critic has_centralized_critic has_critic has_rnn"""
    assert lacking(run, members) == lacking(run.algorithm, f"{attributes} {builders}") == []
    assert vars(run.algorithm_config).items() <= vars(run.algorithm).items()
    assert isinstance(run.losses["agents"], getattr(objectives, loss))
    assert list(run.optimizers["agents"]) == optimized.split()
    assert run.algorithm.has_centralized_critic == name.startswith("ma")
    assert run.algorithm.has_independent_critic == (name[0] == "i" and name != "iql")
    names = [*f"{optimized} {logged}".split(), *(f"grad_norm_{key}" for key in optimized.split())]
    assert {f"train_agents_{key}" for key in names} <= scalars(run.folder_name).keys()


def test_a_subclass_can_add_required_fields():
    class Scaled(Mappo):
        def __init__(self, scale, **kwargs):
            super().__init__(**kwargs)
            self.critic_coef *= scale

    @dataclasses.dataclass
    class ScaledConfig(MappoConfig):
        scale: float = MISSING

        @staticmethod
        def associated_class():
            return Scaled

    assert tiny(algorithm=ScaledConfig(scale=3, critic_coef=2)).losses["agents"].critic_coeff == 6


def test_a_task_that_takes_its_specs_whole_does_not_observe_its_return():
    class Whole(VmasClass):
        def observation_spec(self, env):
            spec = env.full_observation_spec_unbatched.clone()
            del spec["agents", "info"]
            return spec

    run = tiny(Whole("BALANCE", {"max_steps": 8}))
    assert list(run.observation_spec.keys(True, True)) == [("agents", "observation")]


@pytest.mark.parametrize("role", ["model", "critic"])
def test_a_model_that_writes_the_wrong_shape_is_refused_with_both(role):
    class Wide(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs).repeat(1, 2)

    wrong, right = ("5, 4, 8", "5, 4, 4") if role == "model" else ("5, 2", "5, 1")
    with pytest.raises(ConfigError, match=rf"writes the shape \[{wrong}\].*the shape \[{right}\]"):
        tiny(**{role: MlpConfig([], layer_class=Wide)})
