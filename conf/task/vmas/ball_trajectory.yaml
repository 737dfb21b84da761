max_steps: 100
joints: true
