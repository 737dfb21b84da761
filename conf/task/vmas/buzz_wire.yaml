max_steps: 100
random_start_angle: true
collision_reward: -10.0
