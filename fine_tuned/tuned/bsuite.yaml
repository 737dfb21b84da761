# bsuite. These values come from a few exploratory runs on seed 100, and not from a study.

- algorithms: [iql]
  experiment:
    lr: 0.003
    lr_schedule: constant
    # Regret counts from the first episode, so there is no phase of random actions.
    exploration_eps_init: 0.05
    exploration_eps_end: 0.05
    polyak_tau: 0.1
    normalize_observations: false
    observe_agent_id: false
    off_policy_n_envs_per_worker: 20
    off_policy_n_optimizer_steps: 4
    episodes: {batch_size: 16, buffer_size: 1000}
    evaluation_episodes: 10
  algorithm: {double_q: true}
  model: {num_cells: [64, 64], hidden_size: 32}

# These have a tenth of the episodes, and each is up to a hundred times as long.
- algorithms: [iql]
  tasks:
    - cartpole
    - cartpole_noise
    - cartpole_scale
    - cartpole_swingup
    - discounting_chain
    - mountain_car
    - mountain_car_noise
    - mountain_car_scale
  experiment:
    off_policy_n_optimizer_steps: 16
    episodes: {batch_size: 4}

# With returns of up to 100, the GRU learned nothing unless the rewards were normalized.
- algorithms: [iql]
  tasks: [cartpole, cartpole_noise, cartpole_scale]
  experiment:
    exploration_eps_init: 0.02
    exploration_eps_end: 0.02
    normalize_rewards: true
    off_policy_n_envs_per_worker: 10
    off_policy_n_optimizer_steps: 32
  algorithm: {n_step: 8, dueling: true}
