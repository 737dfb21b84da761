defaults: [study, _self_]

settings:
  experiment:
    max_n_frames: 2400000
    on_policy_n_envs_per_worker: 500
    on_policy_collected_frames_per_batch: ???
    on_policy_n_minibatch_iters: ???
    on_policy_minibatch_size: 1000
    normalize_observations: true
    observe_agent_id: ???
  algorithm:
    lmbda: ???
    clip_epsilon: ???
    scale_mapping: ???
    use_tanh_normal: false
    normalize_advantages: true
    normalize_values: true
  model: {num_cells: [64, 64]}
  critic_model: {num_cells: [64, 64]}

hydra:
  sweeper:
    params:
      settings.experiment.gamma: interval(0.93, 0.99)
      settings.experiment.lr: tag(log, interval(7e-4, 4e-3))
      settings.experiment.on_policy_collected_frames_per_batch: choice(5000, 10000, 20000)
      settings.experiment.on_policy_n_minibatch_iters: range(4, 12, 2)
      settings.experiment.observe_agent_id: choice(true, false)
      settings.algorithm.lmbda: interval(0.7, 0.97)
      settings.algorithm.clip_epsilon: interval(0.15, 0.35)
      settings.algorithm.scale_mapping: choice(biased_softplus_1.0, biased_softplus_2.0)
