map_name: 10gen_protoss
capability_config:
  n_units: 20
  n_enemies: 20
  start_positions: {dist_type: surrounded_and_reflect, p: 0.5, map_x: 32, map_y: 32}
  team_gen:
    dist_type: weighted_teams
    observe: true
    unit_types: [stalker, zealot, colossus]
    weights: [0.45, 0.45, 0.1]
continuing_episode: false
difficulty: '7'
game_version: null
move_amount: 2
obs_all_health: true
obs_instead_of_state: false
obs_last_action: false
obs_own_health: true
obs_pathing_grid: false
obs_terrain_height: false
obs_timestep_number: false
reward_death_value: 10
reward_defeat: 0
reward_negative_scale: 0.5
reward_only_positive: true
reward_scale: true
reward_scale_rate: 20
reward_sparse: false
reward_win: 200
replay_dir: ''
replay_prefix: ''
conic_fov: false
use_unit_ranges: true
min_attack_range: 2
obs_own_pos: true
num_fov_actions: 12
state_last_action: true
state_timestep_number: false
step_mul: 8
heuristic_ai: false
debug: false
prob_obs_enemy: 1.0
action_mask: true
