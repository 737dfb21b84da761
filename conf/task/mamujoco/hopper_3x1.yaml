scenario: Hopper
agent_conf: 3x1
agent_obsk: 1
max_steps: 1000
