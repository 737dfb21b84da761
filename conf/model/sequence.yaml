# Models one after another. Choose each as in model/layers@model.layers.l1=mlp,
# and add a third with +model/layers@model.layers.l3=mlp.
defaults:
  - layers@layers.l1: ???
  - layers@layers.l2: ???
  - _self_

# Features between each two layers.
intermediate_sizes: ???
