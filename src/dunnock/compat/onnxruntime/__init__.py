"""For programs written against ONNX Runtime: `from dunnock.compat import onnxruntime`.

Options that cannot change a result are accepted and have no effect. Every failure is a `DunnockError`.
"""

from dunnock.compat.onnxruntime import capi as capi
from dunnock.compat.onnxruntime.capi import onnxruntime_validation as onnxruntime_validation
from dunnock.compat.ort import names as _names
from dunnock.compat.ort.description import ModelMetadata as ModelMetadata
from dunnock.compat.ort.description import NodeArg as NodeArg
from dunnock.compat.ort.options import RunOptions as RunOptions
from dunnock.compat.ort.options import SessionOptions as SessionOptions
from dunnock.compat.ort.session import InferenceSession as InferenceSession

globals().update(_names.NAMES)
__all__ = list(_names.NAMES)

package_name, version, cuda_version = onnxruntime_validation.get_package_name_and_version_info()
__version__ = version
import_capi_exception = None
