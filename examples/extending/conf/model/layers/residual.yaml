name: residual

width: 32
activation_class: torch.nn.ReLU
