# What both agents get, by the first one's action and then the second one's.
payoff: [[8.0, -12.0, -12.0], [-12.0, 0.0, 0.0], [-12.0, 0.0, 0.0]]
