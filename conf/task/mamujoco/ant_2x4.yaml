scenario: Ant
agent_conf: 2x4
agent_obsk: 1
max_steps: 1000
