max_episode_steps: 200
# Each has the environment to itself.
independent_agents: 1
