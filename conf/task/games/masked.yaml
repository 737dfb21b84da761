# The number of agents.
n_agents: 2
# Actions of each agent. At least two are allowed.
n_actions: 4
# Steps in an episode.
max_steps: 3
