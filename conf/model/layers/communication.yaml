# Generated from CommunicationConfig by `python -m benchmarl.cli.write_defaults`.
name: communication

# How an agent combines the messages that it hears: mean (CommNet) or attention (TarMAC). Allowed:
# mean, attention.
aggregation: attention

# Number of rounds of messages in each step. Allowed: at least 1.
n_rounds: 1

# Number of values in a message. Allowed: at least 1.
message_size: 32

# With attention, the size of a key and of a query. Allowed: at least 1.
key_size: 16

# Range: the largest distance over which a message is heard. It needs position_key. With null, all
# agents of the group hear each other. Allowed: at least 0.
radius: null

# Name of the agent's position in a dictionary observation, such as pos.
position_key: null

# Size of each agent's hidden vector. Allowed: at least 1.
hidden_size: 128

# Size of each hidden layer of the MLP that encodes an agent's input. Allowed: at least 1.
encoder_num_cells: [128]
