field_size: [8, 8]
players: 2
max_num_food: 2
sight: 2
force_coop: true
min_player_level: 1
max_player_level: 2
min_food_level: 1
max_food_level: null
penalty: 0.0
max_steps: 50
