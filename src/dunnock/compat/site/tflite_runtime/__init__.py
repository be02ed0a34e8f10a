import _dunnock_stand_in  # noqa: F401

__version__ = "2.14.0"
