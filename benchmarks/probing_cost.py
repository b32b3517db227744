"""What it costs to probe every instance of a specialisation once, as a first tuning on a new device does.

python benchmarks/probing_cost.py gemm:m=16,n=4096,k=4096,dtype=bf16
"""

import argparse
import time
from contextlib import closing

from tilepick.kernels.cache import CodeCache
from tilepick.kernels.problem import parse_key
from tilepick.kernels.runtimes import local_devices
from tilepick.kernels.support import checking_programs
from tilepick.profiler.probing import Prober
from tilepick.profiler.providers.own import KernelCandidate
from tilepick.profiler.supervisor import Supervisor
from tilepick.profiler.workbench import Workbench


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("keys", nargs="+", metavar="KEY")
    parser.add_argument("--device")
    options, cache = parser.parse_args(), CodeCache()
    local = local_devices(options.device)[0]
    target = local.device.target
    with closing(Supervisor(local, cache)) as supervisor:
        for problem in map(parse_key, options.keys):
            candidates = [KernelCandidate(kernel) for kernel in problem.kernels(target)]
            list(cache.build([*checking_programs(problem, target), *(each.program for each in candidates)]))
            supervisor.trusted(Workbench.check_health)
            prober, start = Prober(supervisor, problem), time.perf_counter()
            results = [(each, result) for each in candidates for result in prober.run(each)]
            seconds, distinct = time.perf_counter() - start, len({result.probe for _, result in results})
            print(f"{problem}: {len(candidates)} instances, {len(results)} probes of {distinct} sizes, {seconds:.2f} s")
            for candidate, (probe, verdict) in results:
                if verdict.outcome != "ok":
                    print(f"  {candidate.instance.name} on {probe}: {verdict.outcome}: {verdict.detail}")
            supervisor.keep(())


if __name__ == "__main__":
    main()
