"""The `benchmarl` command.

`parser` declares the commands and their flags, `commands` has a function for each command,
`train` hands `benchmarl run` to Hydra, and `repeat` handles its `--from`. None of them imports
torch until a command needs it.
"""

from benchmarl.cli.commands import main

__all__ = ["main"]
