max_steps: 100
