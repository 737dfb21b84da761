max_steps: 100
n_agents: 4
line_length: 1.0
line_mass: 30.0
desired_velocity: 0.05
