name: lstm

# Size of each layer's state.
hidden_size: 128
# Recurrent layers.
n_layers: 1
# Whether the recurrent layers have biases.
bias: true
# Dropout between recurrent layers.
dropout: 0.0
# Not needed: experiment.compile decides what is compiled.
compile: false
# Units in the MLP's hidden layers.
mlp_num_cells: [256, 256]
# Class of the MLP's layers.
mlp_layer_class: torch.nn.Linear
# Class of the MLP's activation.
mlp_activation_class: torch.nn.Tanh
# Keywords of the activation.
mlp_activation_kwargs: null
# Class of the MLP's normalisation.
mlp_norm_class: null
# Keywords of the normalisation.
mlp_norm_kwargs: null
