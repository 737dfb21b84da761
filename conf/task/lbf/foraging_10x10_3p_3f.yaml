# Number of rows and columns of the grid.
field_size: [10, 10]
# Number of agents.
players: 3
# Number of food items at the start of an episode, if there is room for them.
max_num_food: 3
# Number of cells that an agent sees in each direction.
sight: 10
# Whether food is given a level that agents can only load together.
force_coop: false
# Lowest level of an agent.
min_player_level: 1
# Highest level of an agent.
max_player_level: 2
# Lowest level of a food item.
min_food_level: 1
# Highest level of a food item. With null, `rules` derives it from the agents' levels.
max_food_level: null
# With S the sum of the three lowest agent levels, food has a level of at most S - 1 under paper
# (lbforaging 1, as in Papoudakis et al. 2021), and of at most S under v3 (lbforaging 2). With
# force_coop it is S under both.
rules: paper
# Penalty for trying to load food whose level is too high.
penalty: 0.0
# Number of steps after which an episode is truncated.
max_steps: 50
# The simulator: torch, which is batched and compiled, or original for the package lbforaging.
backend: torch
