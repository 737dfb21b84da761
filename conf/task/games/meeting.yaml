# The number of agents.
n_agents: 2
# Steps in an episode.
max_steps: 3
# Distance from the mean position that counts as optimal.
radius: 0.2
