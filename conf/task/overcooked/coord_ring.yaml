layout: coord_ring
max_steps: 400
random_reset: false
# false leaves the kitchen an image, for a Cnn.
flatten: true
# Weight of the rewards for steps towards a soup. They count in the return.
shaping: 0.0
