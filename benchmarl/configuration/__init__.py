"""Config fields and their checks, presets, and the parsing of command-line overrides.

- `fields` declares and checks fields; `experiment` holds `ExperimentConfig`.
- `field_roles` says which fields identify a run; `limits` bounds their sizes.
- `registry` and `presets` read the packaged `conf/` and `fine_tuned/` folders.
- `overrides`, `composition`, `hydra_errors` and `explicit_keys` adapt Hydra.
- `server` has the settings that `benchmarl serve` shares with a run's own server.
- `option_help` describes the fields for the YAML files and the manual.
"""
