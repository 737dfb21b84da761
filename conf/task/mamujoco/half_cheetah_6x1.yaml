scenario: HalfCheetah
agent_conf: 6x1
agent_obsk: 1
max_steps: 1000
