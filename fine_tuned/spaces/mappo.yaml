defaults: [on_policy, _self_]
