groups:
  cart:
    agents: [cart]
    observation: {type: Box, shape: [4]}
    action: {type: Discrete, n: 2}
