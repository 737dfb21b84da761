# Generated from GruConfig by `python -m benchmarl.cli.write_defaults`.
name: gru

# Size of each recurrent layer's hidden state. Allowed: at least 1.
hidden_size: 128

# Number of stacked recurrent layers. Allowed: at least 1.
n_layers: 1

# Give the recurrent layers biases.
bias: true

# Dropout probability between recurrent layers, if n_layers > 1. Allowed: at least 0, below 1.
dropout: 0.0

# Accepted for BenchMARL's configs, but has no effect. Use experiment.compile.
compile: false

# Size of each hidden layer of the MLP after the recurrent layers. Allowed: at least 1.
mlp_num_cells: [256, 256]

# Class of the MLP's linear layers. Allowed: a subclass of Module.
mlp_layer_class: torch.nn.Linear

# Activation function after each hidden layer of the MLP. Allowed: a subclass of Module.
mlp_activation_class: torch.nn.Tanh

# Keyword arguments of mlp_activation_class.
mlp_activation_kwargs: null

# Normalization layer in the MLP, such as torch.nn.LayerNorm. null adds none. Allowed: a subclass of
# Module.
mlp_norm_class: null

# Keyword arguments of mlp_norm_class.
mlp_norm_kwargs: null

# Put a linear layer of hidden_size units, and mlp_activation_class, before the recurrent layers.
input_layer: false
