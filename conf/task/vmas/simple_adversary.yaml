max_steps: 100
n_agents: 3
n_adversaries: 1
