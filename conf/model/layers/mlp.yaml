name: mlp

# Units in each hidden layer.
num_cells: [256, 256]
# Class of a layer.
layer_class: torch.nn.Linear
# Class of the activation after each hidden layer.
activation_class: torch.nn.Tanh
# Keywords of the activation.
activation_kwargs: null
# Class of the normalisation after each hidden layer.
norm_class: null
# Keywords of the normalisation.
norm_kwargs: null
# Trailing input dimensions that are flattened.
num_feature_dims: 1
