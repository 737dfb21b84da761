map_size: 45
minimap_mode: false
step_reward: -0.005
dead_penalty: -0.1
attack_penalty: -0.1
attack_opponent_reward: 0.2
max_cycles: 1000
extra_features: false
