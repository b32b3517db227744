"""Ask a service for a GEMM, launch the instance from the answer's `launch` block alone, and check the result.

tilepick build --target sm90 --op gemm --out bundle
python examples/launch_served.py bundle 16 4096 4096        # TILEPICK_URL and TILEPICK_TOKEN name the service
"""

import os
import sys
from pathlib import Path

import httpx
import numpy as np
from ml_dtypes import bfloat16

from tilepick.kernels.cache import CodeCache
from tilepick.kernels.launch import Step
from tilepick.kernels.runtimes import platform_devices
from tilepick.kernels.targets import find_target

folder, m, n, k = Path(sys.argv[1]), *map(int, sys.argv[2:5])
cache = CodeCache([folder])
(bundle,) = cache.bundles
runtime = platform_devices(find_target(bundle.manifest.target).platform)[0].open(cache)

token = os.environ.get("TILEPICK_TOKEN")
response = httpx.get(
    os.environ.get("TILEPICK_URL", "http://127.0.0.1:8000") + "/v1/select/gemm",
    params={"device": runtime.device.name, "m": m, "n": n, "k": k, "dtype": "bf16", "library": "tilepick"},
    headers={"Authorization": f"Bearer {token}"} if token else {},
)
answer = response.raise_for_status().json()
print(f"{answer['instance']['name']}: {answer['source']}, {answer['time_us']} us")

# The service sends no code. The instance's id finds it in the bundle.
programs = {instance.id: instance.program for instance in bundle.manifest.instances}
if answer["instance"]["id"] not in programs:
    sys.exit("the bundle lacks this instance: build it with the service's release, and with no --limit")
code = bundle.code(programs[answer["instance"]["id"]])
# An id outlives a release, so make sure that this is the code that was verified.
if (verified := answer["evidence"].get("code_hashes")) and not code.is_among(verified):
    sys.exit("the bundle has other code for this instance: build it with the service's release")

random = np.random.default_rng(0)
a = random.uniform(-1, 1, (m, k)).astype(bfloat16)
b = random.uniform(-1, 1, (n, k)).astype(bfloat16)  # layout rcr: B lies as a Linear's weight does
sizes = {"a": a.nbytes, "b": b.nbytes, "c": 2 * m * n, "workspace": answer["launch"]["workspace_bytes"]}
addresses = {name: runtime.allocate(size) for name, size in sizes.items() if size}
runtime.write(addresses["a"], a.tobytes())
runtime.write(addresses["b"], b.tobytes())

steps = [Step.from_description(step) for step in answer["launch"]["steps"]]
for launch in runtime.bind(code, steps, addresses):
    launch()

c = np.frombuffer(runtime.read(addresses["c"], sizes["c"]), bfloat16).reshape(m, n).astype(np.float64)
expected = a.astype(np.float64) @ b.astype(np.float64).T
np.testing.assert_allclose(c, expected, rtol=2**-7, atol=k * 2**-18)
print(f"right: relative error {np.linalg.norm(c - expected) / np.linalg.norm(expected):.1e}")
