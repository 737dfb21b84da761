n_agents: 2
max_steps: 5
