"""The user's own modules, such as the one in `my_module:MyEnv-v0`."""

import os
import sys


def find_modules_here() -> None:
    """Look in the working folder too, as a script would. Commands that only read data never do."""
    sys.path.append(os.getcwd())
