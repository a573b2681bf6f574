"""`python -m gpumart` is the `gpumart` command, for an environment that is not on `PATH`."""

import os
import sys

from ._command import executable

os.execv(executable(), ["gpumart", *sys.argv[1:]])
