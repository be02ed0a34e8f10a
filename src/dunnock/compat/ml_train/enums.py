"""The C API's enumerations, without their prefixes."""

from __future__ import annotations

from enum import IntEnum


class Error(IntEnum):
    NONE = 0
    INVALID_PARAMETER = -22
    STREAMS_PIPE = -86
    TRY_AGAIN = -11
    UNKNOWN = -1073741824
    TIMED_OUT = -1073741823
    NOT_SUPPORTED = -1073741822
    PERMISSION_DENIED = -13
    OUT_OF_MEMORY = -12
    IO_ERROR = -5


class LayerType(IntEnum):
    INPUT = 0
    FC = 1
    BN = 2
    CONV2D = 3
    POOLING2D = 4
    FLATTEN = 5
    ACTIVATION = 6
    ADDITION = 7
    CONCAT = 8
    MULTIOUT = 9
    EMBEDDING = 10
    RNN = 11
    LSTM = 12
    SPLIT = 13
    GRU = 14
    PERMUTE = 15
    DROPOUT = 16
    BACKBONE_NNSTREAMER = 17
    CENTROID_KNN = 18
    CONV1D = 19
    LSTMCELL = 20
    GRUCELL = 21
    RNNCELL = 22
    ZONEOUTLSTMCELL = 23
    ATTENTION = 24
    MOL_ATTENTION = 25
    MULTI_HEAD_ATTENTION = 26
    LAYER_NORMALIZATION = 27
    POSITIONAL_ENCODING = 28
    IDENTITY = 29
    SWIGLU = 30
    WEIGHT = 31
    ADD = 32
    SUBTRACT = 33
    MULTIPLY = 34
    DIVIDE = 35
    TRANSPOSE = 36
    CONV2D_TRANSPOSE = 37
    POW = 38
    TENSOR = 39
    SQRT = 40
    SINE = 41
    COSINE = 42
    TANGENT = 43
    MATMUL = 44
    CHANNEL_SHUFFLE = 45
    NEG = 46
    GATHER = 47
    REDUCE_SUM = 48
    SLICE = 49
    CAST = 50
    REDUCE_MEAN = 51
    RESHAPE = 52
    UPSAMPLE2D = 53
    PREPROCESS_FLIP = 300
    PREPROCESS_TRANSLATE = 301
    PREPROCESS_L2NORM = 302
    LOSS_MSE = 500
    LOSS_CROSS_ENTROPY_SIGMOID = 501
    LOSS_CROSS_ENTROPY_SOFTMAX = 502
    RMSNORM = 503
    UNKNOWN = 999


class OptimizerType(IntEnum):
    ADAM = 0
    SGD = 1
    ADAMW = 2
    UNKNOWN = 999


class LrSchedulerType(IntEnum):
    CONSTANT = 0
    EXPONENTIAL = 1
    STEP = 2
    COSINE = 3
    UNKNOWN = 999


class DatasetMode(IntEnum):
    TRAIN = 0
    VALID = 1
    TEST = 2


class SummaryType(IntEnum):
    MODEL = 0
    LAYER = 1
    TENSOR = 2


class ModelFormat(IntEnum):
    BIN = 0
    INI = 1
    INI_WITH_BIN = 2
    FLATBUFFER = 3
    ONNX = 4
    QNN = 5
