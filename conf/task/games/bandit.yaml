# The number of agents.
n_agents: 2
# Arms of each agent.
n_arms: 4
# Standard deviation of a reward.
noise: 0.1
