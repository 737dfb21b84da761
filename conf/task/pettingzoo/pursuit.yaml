task: pursuit
max_cycles: 500
x_size: 16
y_size: 16
n_evaders: 30
n_pursuers: 8
obs_range: 7
shared_reward: true
