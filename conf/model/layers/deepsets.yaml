name: deepsets

# How a set's elements are combined: sum (or add), mean, max, min or mul.
aggr: sum
# Features that the local network gives each element.
out_features_local_nn: 256
# Units in each hidden layer of the local network.
local_nn_num_cells: [128, 128]
# Class of the local network's activation.
local_nn_activation_class: torch.nn.Tanh
# Units in each hidden layer of the network after the aggregation.
global_nn_num_cells: [256, 256]
# Class of that network's activation.
global_nn_activation_class: torch.nn.Tanh
