max_steps: 100
n_agents: 3
obs_agents: true
