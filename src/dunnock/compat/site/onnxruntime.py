import sys

import _dunnock_stand_in  # noqa: F401

from dunnock.compat import onnxruntime

sys.modules[__name__] = onnxruntime
