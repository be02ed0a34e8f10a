"""Building a model one operator at a time. `core` and `call` are the machinery; each other module is a family."""

from dunnock.api.builder.activations import Activations
from dunnock.api.builder.arithmetic import Arithmetic
from dunnock.api.builder.attention import ScaledDotProduct
from dunnock.api.builder.conversion import Conversion
from dunnock.api.builder.detection import Detection
from dunnock.api.builder.indexing import Indexing
from dunnock.api.builder.logic import Logic
from dunnock.api.builder.movement import Movement
from dunnock.api.builder.normalization import Normalization
from dunnock.api.builder.pooling import Pooling
from dunnock.api.builder.products import Products
from dunnock.api.builder.recurrent import Recurrent
from dunnock.api.builder.reduction import Reduction
from dunnock.api.builder.regions import RegionsOfInterest
from dunnock.api.builder.signals import Signals
from dunnock.api.builder.spatial import Spatial


class GraphBuilder(
    Activations,
    Arithmetic,
    Conversion,
    Detection,
    Indexing,
    Logic,
    Movement,
    Normalization,
    Pooling,
    Products,
    Recurrent,
    Reduction,
    RegionsOfInterest,
    ScaledDotProduct,
    Signals,
    Spatial,
):
    """Builds a `Model` one operator at a time. Methods are named as in the Python array API, where it has them.

    Each call infers its result's shape, type and quantisation. A wrong one raises a `DunnockError` with every broken
    rule, and leaves the builder as it was. Every operator takes `name=`, `quantization=` and `dtype=` for its result.
    """
