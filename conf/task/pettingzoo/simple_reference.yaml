task: simple_reference
max_cycles: 100
local_ratio: 0.5
