map_name: 3m
max_steps: 100
see_enemy_actions: true
walls_cause_death: true
attack_mode: closest
won_battle_bonus: 1.0
