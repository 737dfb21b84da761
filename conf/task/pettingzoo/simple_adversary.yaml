task: simple_adversary
max_cycles: 100
N: 2
