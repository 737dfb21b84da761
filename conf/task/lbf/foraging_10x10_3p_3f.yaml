field_size: [10, 10]
players: 3
max_num_food: 3
sight: 10
force_coop: false
min_player_level: 1
max_player_level: 2
min_food_level: 1
max_food_level: null
penalty: 0.0
max_steps: 50
