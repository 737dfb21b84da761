task: simple_crypto
max_cycles: 100
