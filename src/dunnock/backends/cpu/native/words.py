"""The layout of the words that Python shares with the executor."""

from enum import IntEnum


class Frame(IntEnum):
    """The words that describe one run."""

    STEPS = 0
    STEP_COUNT = 1
    ADDRESSES = 2
    SCRATCH = 3
    SCRATCH_STRIDE = 4
    FAULT = 5
    FAULT_VALUE = 6
    STOP = 7
    CLOCKS = 8
    """Null, or where to note the time in nanoseconds before each step, and after the last."""
    POOL = 9
    """Read only by the entry from Python, as is the next."""
    FIRST_ITEM = 10
    """The word at which a tuple's items start, which differs among Python's versions."""


class Record(IntEnum):
    """The words of one step. `KERNEL` is a place among the addresses; `ARGUMENTS` counts words from the record."""

    KERNEL = 0
    TASKS = 1
    CHUNKS = 2
    ARGUMENTS = 3


class Shared(IntEnum):
    """The words of a pool, spaced so that no two share a pair of cache lines."""

    THREADS = 0
    MUST_QUIT = 1
    """Set under the mutex."""
    UNFINISHED = 16
    HAS_SLEEPERS = 32
    MUTEX = 48
    CONDITION = 64
    SLOTS = 80


class Slot(IntEnum):
    RANGE = 0
    RECORD = 1
    FRAME = 2
    POOL = 3
    THREAD = 4
    HANDLE = 5
    IS_STARTED = 6
    SIZE = 16
