from tensorctl_engine.ops.verify import Cell as Cell
from tensorctl_engine.ops.verify import copy_matrix as copy_matrix
