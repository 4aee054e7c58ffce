"""Limits on the time and memory that an untrusted file can take to read and to lower."""

MAX_NODES = 1 << 14  # and as many initializers
MAX_PORTS = 1 << 12  # inputs or outputs of a node or of the graph, and numbers in an attribute
MAX_EDGES = 1 << 16  # all nodes' inputs and outputs together
MAX_NAME = 1 << 10  # characters
MAX_FIELDS = 1 << 20  # of the protobuf messages in a file
MAX_DEPTH = 32  # of messages within messages
MAX_CONSTANT_BYTES = 1 << 28  # of the tensors that are not weights
MAX_GROWN_ELEMENTS = 1 << 28  # of a tensor that is made from smaller constants and weights alone
MAX_STEPS = 1 << 16  # that one call is lowered to
MAX_FOLDED_BYTES = 1 << 24  # read and written to work out one call's shapes
