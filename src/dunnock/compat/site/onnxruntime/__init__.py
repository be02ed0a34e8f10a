import _dunnock_stand_in  # noqa: F401

from dunnock.compat import onnxruntime as _ours

globals().update({name: value for name, value in vars(_ours).items() if not name.startswith("_")})
__version__, __all__, __path__ = _ours.__version__, _ours.__all__, _ours.__path__
