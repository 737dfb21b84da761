"""Run a command with the simulated GPU. Usage: python -m support.simulated_gpu COMMAND..."""

import os
import sys

from support.simulated_gpu import make_environment

os.execvpe(sys.argv[1], sys.argv[1:], {**os.environ, **make_environment()})
