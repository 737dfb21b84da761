map_name: 6h_vs_8z
max_steps: 100
see_enemy_actions: true
walls_cause_death: true
attack_mode: closest
won_battle_bonus: 1.0
