from dunnock.compat.litert import *  # noqa: F403
