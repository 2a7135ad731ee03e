"""The numbers of the fields, as onnx.proto gives them."""

from enum import IntEnum


class ModelField(IntEnum):
    IR_VERSION, PRODUCER_NAME, PRODUCER_VERSION, GRAPH, OPSET_IMPORT = 1, 2, 3, 7, 8
    METADATA_PROPS, TRAINING_INFO, FUNCTIONS = 14, 20, 25


class GraphField(IntEnum):
    NODE, INITIALIZER, INPUT, OUTPUT, SPARSE_INITIALIZER = 1, 5, 11, 12, 15


class FunctionField(IntEnum):
    NAME, INPUT, OUTPUT, NODE, DOMAIN, DEFAULTS, OVERLOAD = 1, 4, 5, 7, 10, 11, 13


class NodeField(IntEnum):
    INPUT, OUTPUT, NAME, OP_TYPE, ATTRIBUTE, DOMAIN, OVERLOAD = 1, 2, 3, 4, 5, 7, 8


class AttributeField(IntEnum):
    NAME, FLOAT, INT, STRING, TENSOR, GRAPH, FLOATS, INTS, STRINGS = 1, 2, 3, 4, 5, 6, 7, 8, 9
    TENSORS, GRAPHS, TYPE_PROTO, KIND, REFERENCE = 10, 11, 14, 20, 21
    SPARSE_TENSOR, SPARSE_TENSORS = 22, 23


class TensorField(IntEnum):
    DIMS, DATA_TYPE, SEGMENT, FLOAT_DATA, INT32_DATA, STRING_DATA, INT64_DATA = 1, 2, 3, 4, 5, 6, 7
    NAME, RAW_DATA, DOUBLE_DATA, UINT64_DATA, EXTERNAL_DATA, DATA_LOCATION = 8, 9, 10, 11, 13, 14


class SparseField(IntEnum):
    VALUES, DIMS = 1, 3


class TypeField(IntEnum):
    TENSOR, SEQUENCE, MAP, SPARSE_TENSOR, OPTIONAL = 1, 4, 5, 8, 9


# Many small messages have these two: an operator set, a port, a tensor's type, an axis.
class EntryField(IntEnum):
    KEY, VALUE = 1, 2
