"""The first import of every stand-in, since the program may be in another environment than `dunnock exec`."""

import sys

try:
    from dunnock.compat.stand_ins import InstalledTools
except ModuleNotFoundError as failure:
    # An ImportError would be caught, and taken for a missing runtime.
    raise SystemExit(f"{sys.executable} lacks {failure.name}.\n  To fix: install Dunnock for that Python.") from None

InstalledTools.install()
