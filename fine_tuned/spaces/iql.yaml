defaults: [q_learning, _self_]
