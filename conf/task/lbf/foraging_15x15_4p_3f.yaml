field_size: [15, 15]
players: 4
max_num_food: 3
sight: 15
force_coop: false
min_player_level: 1
max_player_level: 2
min_food_level: 1
max_food_level: null
penalty: 0.0
max_steps: 50
