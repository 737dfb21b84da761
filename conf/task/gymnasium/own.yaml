# An id, or the dotted path of a factory. Its own keywords take a plus: +task.KEY=VALUE.
factory: null
# Of the task in results; null: the environment's own.
name: null
# After which an episode is cut short; null: never.
max_steps: null
# The agents of each group; null: <name>_<number> is in <name>.
group_map: null
# Whether images and other arrays become vectors.
flatten: false
# Each has the environment to itself.
independent_agents: 1
