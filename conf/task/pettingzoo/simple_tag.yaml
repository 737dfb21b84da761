task: simple_tag
max_cycles: 100
num_good: 2
num_adversaries: 3
num_obstacles: 2
