from dunnock.compat.ort import names as _names

globals().update(_names.NAMES)
Session = _names.NAMES["InferenceSession"]
