scenario: Walker2d
agent_conf: 2x3
agent_obsk: 1
max_steps: 1000
