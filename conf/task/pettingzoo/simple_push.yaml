task: simple_push
max_cycles: 100
