# Number of agents.
n_agents: 2
# Number of possible goals, and so of actions.
n_goals: 4
