defaults:
  - experiment: base_experiment
  - algorithm: ???
  - task: ???
  - model: layers/mlp
  - model@critic_model: layers/mlp
  - _self_

seed: 0
# Subclasses of Callback: a dotted path, or {_target_: path, keyword: value}, for each.
callbacks: []
