# The number of agents.
n_agents: 2
# The number of cues, and of actions.
n_cues: 3
# Steps in an episode.
max_steps: 4
