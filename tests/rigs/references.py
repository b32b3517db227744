"""Running a problem's reference kernel, to compare it with NumPy."""

import ml_dtypes  # noqa: F401  (gives NumPy the types' names)
import numpy as np

from rigs.checking import runtime
from tilepick.kernels.dtypes import DTYPES
from tilepick.profiler.memory import Memory


def reference_and_operands(problem, seed=0, output=-1):
    """An output's expected values, NaN where it must stay untouched, and all tensors in double precision."""
    on, random = runtime(), np.random.default_rng(seed)
    operands, addresses, output = {}, {}, [tensor for tensor in problem.tensors() if tensor.written][output]
    with Memory(on) as memory:
        for tensor in problem.tensors():
            values = tensor.contents(seed) if tensor.contents else random.uniform(-3, 3, tensor.span)
            flat = np.asarray(values).astype(DTYPES[tensor.dtype].numpy)
            addresses[tensor.name] = memory.allocate(flat.nbytes)
            on.write(addresses[tensor.name], flat.tobytes())
            strides = [8 * stride for stride in tensor.strides]
            operands[tensor.name] = np.lib.stride_tricks.as_strided(flat.astype(float), tensor.shape, strides)
            if tensor.written:
                addresses[f"{tensor.name}_expected"] = memory.allocate(8 * tensor.elements)
        results, addresses["exact"] = addresses[f"{output.name}_expected"], memory.allocate(32)
        on.write(addresses["exact"], bytes(32))
        reference = problem.reference(on.target)
        for launch in on.bind(on.cache.get(reference.program), reference.steps(problem, on.device), addresses):
            launch()
        values, tolerances = np.frombuffer(on.read(results, 8 * output.elements), np.float32).reshape(-1, 2).T
    return np.where(tolerances < 0, np.nan, values).reshape(output.shape), operands
