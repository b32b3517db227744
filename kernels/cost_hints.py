"""What a family tells the cost model about an instance, beyond the traits that mean the same in every family."""

from typing import NamedTuple


class CostHints(NamedTuple):
    """The defaults describe a plain tiled kernel, and stand for any instance of another library."""

    transposed: bool = False  # block_n is on the matrix instruction's tall side, and block_m on its flexible one
    atom_speed: float = 1.0  # the multiply instruction's share of the device's peak
    cluster_m: int = 1  # blocks that share each load of B
    cluster_n: int = 1  # blocks that share each load of A
    split_in_cluster: bool = False  # the parts of a split meet in shared memory, with no second launch
    stream_k: bool = False  # the steps along K are shared evenly among all blocks
    extra_launches: int = 0  # other than the reduction of a split
    load_cost: float = 1.0  # relative to whole, aligned chunks
    store_cost: float = 1.0  # relative to the family's best store
    empty_cost: float = 0.0  # the share that is added to its time as the last tile along M empties
