# The network of Mnih et al. 2015, for Atari.
defaults:
  - layers/cnn@_here_
  - _self_

cnn_num_cells: [32, 64, 64]
cnn_kernel_sizes: [8, 4, 3]
cnn_strides: [4, 2, 1]
cnn_activation_class: torch.nn.ReLU
mlp_num_cells: [512]
mlp_activation_class: torch.nn.ReLU
image_scale: 0.00392156862745098
