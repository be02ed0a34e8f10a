from dunnock.compat.ort import names as _names

package_name = "onnxruntime"
__version__ = _names.VERSION
