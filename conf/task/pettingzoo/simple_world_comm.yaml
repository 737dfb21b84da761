task: simple_world_comm
max_cycles: 100
num_good: 2
num_adversaries: 4
num_obstacles: 1
num_food: 2
num_forests: 2
