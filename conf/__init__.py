"""The Hydra config tree, installed as `benchmarl.conf`."""
