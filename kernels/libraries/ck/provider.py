"""CK's instances as ordinary candidates, which tilepick verifies, times and launches."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from ...instance import Instance
from ...launch import WORKSPACE
from ...ops.grouped_gemm import GroupedGemm
from ...problem import Problem
from ...provider import Candidate, Provider, Site, Unsupported
from ...runtimes.base import Runtime, Work, in_order
from . import shim
from .calls import Family, GroupTable, family_of, sizes_of
from .instances import LIBRARY, ck_instance

SPLITS = (1, 2, 4, 8, 16)
_NOWHERE = 1 << 40  # an aligned address, for asking about a call that is not made

log = logging.getLogger(__name__)


class CkCandidate(Candidate):
    def __init__(self, instance: Instance, toolchain: str, family: Family, path: Path, index: int) -> None:
        self.instance = instance
        self.toolchain = toolchain
        self._family = family
        self._path = path
        self._index = index

    def supports(self, problem: Problem) -> bool:
        try:
            self._plan(problem, [_NOWHERE] * 4)
        except Unsupported:
            return False
        return True

    def workspace(self, problem: Problem) -> int:
        return self._plan(problem, [_NOWHERE] * 4).workspace_bytes

    def bind(self, runtime: Runtime, problem: Problem, addresses: Mapping[str, int]) -> Work:
        operands = [addresses[tensor.name] for tensor in problem.tensors() if tensor.role != "index"]
        plan = self._plan(problem, [*operands, addresses.get(WORKSPACE, 0)])
        works: list[Work] = [lambda: plan.run(runtime.stream)]
        if isinstance(problem, GroupedGemm):
            table = GroupTable(target=runtime.target, spec=problem.specialisation)
            works[:0] = runtime.bind(runtime.cache.get(table.program), table.steps(problem, runtime.device), addresses)
        return in_order(works)

    def _plan(self, problem: Problem, addresses: Sequence[int]) -> shim.Plan:
        if family_of(problem) != self._family or (sizes := sizes_of(problem)) is None:
            raise Unsupported("the shim does not cover this problem")
        return shim.Plan(self._path, self._index, [*sizes, int(self.instance.traits["split_k"])], addresses)


class SplitCandidate(CkCandidate):
    """Adds the parts of K in the output's type, so it rounds once for each."""

    composite = True
    in_place = False


class CkShimProvider(Provider):
    library = LIBRARY

    def candidates(self, problem: Problem, site: Site) -> Sequence[Candidate]:
        family = family_of(problem)
        if family is None or not runs_ck(site) or (root := shim.find_rocm()) is None:
            return ()
        return _candidates(problem.op, root, family, site.cache.folder)


def runs_ck(site: Site) -> bool:
    return site.local.device.target.platform == "hip"


@cache
def _candidates(op: str, root: Path, family: Family, folder: Path) -> Sequence[Candidate]:
    try:
        path, toolchain = shim.build(root, family, folder)
        names = shim.type_strings(path)
    except shim.ShimError as error:
        log.warning("CK's instances of %s cannot be run in process: %s", op, error)
        return ()
    found, seen = [], Counter[str]()
    for index, name in enumerate(names):
        for split in SPLITS if family.kind == "UNIVERSAL_GEMM" else (1,):
            kind = SplitCandidate if split > 1 else CkCandidate
            found.append(kind(ck_instance(op, name, split, seen[name]), toolchain, family, path, index))
        seen[name] += 1
    return found
