max_episode_steps: 500
# Each has the environment to itself.
independent_agents: 1
