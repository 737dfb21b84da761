# Number of robots.
n_agents: 4
# Number of shelves that are requested at any time.
request_queue_size: 4
# Number of rows of shelf blocks.
shelf_rows: 2
# Number of columns of shelf blocks, which must be odd.
shelf_columns: 3
# Length of a shelf block, in cells.
column_height: 8
# Number of cells that a robot sees in each direction.
sensor_range: 1
# Number of bits that a robot can send to its neighbors at each step.
msg_bits: 0
# Who is rewarded for a delivery: individual, global or two_stage.
reward_type: individual
# Number of steps without a delivery after which an episode ends. With null there is no such limit.
max_inactivity_steps: null
# Number of steps after which an episode is truncated.
max_steps: 500
# The simulator: torch, which is batched and compiled, or original for the package rware.
backend: torch
