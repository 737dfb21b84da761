max_steps: 100
mirror_passage: false
observe_rel_pos: false
done_on_completion: false
final_reward: 0.01
