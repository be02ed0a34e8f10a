from dunnock.compat.ort import errors as _errors
from dunnock.compat.ort import names as _names
from dunnock.compat.ort import options as _options
from dunnock.compat.ort import refused as _refused

globals().update(_names.NAMES | _errors.EXCEPTIONS | _refused.IN_CAPI)
get_default_session_options = _options.SessionOptions
kNextPowerOfTwo, kSameAsRequested = range(2)
