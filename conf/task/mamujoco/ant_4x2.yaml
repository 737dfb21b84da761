scenario: Ant
agent_conf: 4x2
agent_obsk: 1
max_steps: 1000
