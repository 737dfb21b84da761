task: simple_spread
max_cycles: 100
N: 3
local_ratio: 0.5
