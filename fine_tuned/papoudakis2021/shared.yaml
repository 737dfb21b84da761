# Papoudakis et al. 2021, "Benchmarking Multi-Agent Deep Reinforcement Learning Algorithms in
# Cooperative Tasks" (arXiv:2006.07869v4), with parameter sharing. This file has what all families
# share: sections 4.1 to 4.5, and the behavior of the authors' code, EPyMARL, in 2021.

- experiment:
    gamma: 0.99
    adam_eps: 1.0e-8
    clip_grad_val: 10.0
    polyak_tau: 0.01
    hard_target_update_frequency: 200
    prefer_continuous_actions: false
    observe_agent_id: true
    episodes: {enabled: true}
    rewards: {team_sum: true, standardize: batch}
    evaluation_episodes: 100
    evaluation_deterministic_actions: false
    render: false
  # A family's file chooses between two hidden layers, and a linear layer before a GRU.
  model:
    activation_class: torch.nn.ReLU
    mlp_activation_class: torch.nn.ReLU
    input_layer: true
    mlp_num_cells: []
  critic_model: {name: mlp, activation_class: torch.nn.ReLU}

# On-policy: ten episodes for each update. EPyMARL bootstraps at the time limit here.
- algorithms: [ia2c, maa2c, coma, ippo, mappo]
  experiment:
    max_n_frames: 20_000_000
    evaluation_interval: 500_000
    on_policy_n_envs_per_worker: 10
    on_policy_n_minibatch_iters: 1
- algorithms: [ia2c, maa2c]
  algorithm: {critic_coef: 1.0}
- algorithms: [ippo, mappo]
  experiment: {on_policy_n_minibatch_iters: 4}
  algorithm: {clip_epsilon: 0.2, recompute_advantages: true}

# Off-policy: after each episode, one update on 32 episodes.
- algorithms: [iql, vdn, qmix, maddpg]
  experiment:
    max_n_frames: 2_000_000
    evaluation_interval: 50_000
    off_policy_n_envs_per_worker: 1
    off_policy_n_optimizer_steps: 1
    off_policy_memory_size: 1_000_000
    episodes: {batch_size: 32, buffer_size: 5000}
    rewards: {end_at_time_limit: true}
- algorithms: [iql, vdn, qmix]
  experiment: {exploration_eps_init: 1.0, exploration_eps_end: 0.05}
  algorithm: {double_q: true}
- algorithms: [qmix]
  algorithm: {mixing_embed_dim: 32, hypernet_hidden_dim: 64}
- algorithms: [maddpg]
  algorithm: {gumbel_softmax: true, logit_penalty: 0.001}
