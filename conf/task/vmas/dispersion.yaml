max_steps: 100
n_agents: 4
n_food: 4
share_reward: true
food_radius: 0.02
penalise_by_time: false
