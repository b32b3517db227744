"""Convolution's instances."""

from collections.abc import Iterable

from ...kernel import Kernel
from ...targets import Target
from .cells import cell_convs
from .depthwise import depthwise_convs
from .halo import halo_convs
from .hopper_space import hopper_convs
from .lined import lined_convs
from .merged import merged_convs
from .patch import patch_convs
from .problem import Conv
from .tiled import tiled_convs

_FAMILIES = (hopper_convs, halo_convs, lined_convs, tiled_convs, patch_convs, cell_convs, merged_convs, depthwise_convs)


def space(spec: Conv, target: Target) -> Iterable[Kernel]:
    return [kernel for family in _FAMILIES for kernel in family(spec, target)] if spec.has_kernels else ()
