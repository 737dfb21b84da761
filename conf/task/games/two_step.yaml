# What any second step pays after the first agent's action 0.
safe_payoff: 7.0
# The 2 by 2 matrix that is played after its action 1.
risky_payoff: [[0.0, 1.0], [1.0, 8.0]]
