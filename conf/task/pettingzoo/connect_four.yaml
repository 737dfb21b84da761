task: connect_four
max_steps: 42
# false leaves the board an image, for a Cnn.
flatten: true
# A policy for each player. null gives both the same one, whose mean return says nothing.
group_map:
  player_0: [player_0]
  player_1: [player_1]
