"""Relate a run to its checkpoints: what to save, and whether and where a run may resume.

`benchmarl.storage` handles the files. This package knows what is in them.

When a run starts:

- `run_location` finds its folder, and the checkpoint that it starts from, if any.
- `run_fingerprint` hashes the user's code that it depends on, with help from `seed_patterns` and
  `initial_values`.
- `lineage` compares the fingerprint and the configs with the checkpoint's. It then resumes the run,
  refuses to, or starts a new run from the checkpoint.
- `compatibility` checks that the saved weights and optimizer state fit the networks.
- `origin` records the command, the commit and the source files, which `command_line`, `git_state`
  and `source_files` find.

When it is saved or restored:

- `config_io` turns configs into serializable data and back.
- `checkpoint_layout` says where each part's state lies in a checkpoint.
- `named_code` finds the user's functions that a config names by a string.

When a checkpoint is used without its run:

- `loading` builds the policy alone.
- `curriculum` brings new evaluation environments to the stage that the run had reached.
- `benchmarl_checkpoints` reads the checkpoints of upstream BenchMARL.
- `past_run` and `past_code` read the settings and find the classes, to train the run again.
"""
