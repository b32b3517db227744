"""A reader of a kernel's headers finds its traits and arguments there, in concepts, and the layers keep their roles."""

import re
from functools import cache

import pytest

from tilepick.kernels.problem import operations
from tilepick.kernels.targets import TARGETS
from tilepick.kernels.toolchain.program import TILES, find_header

HEADERS = sorted(TILES.parent.rglob("*.hpp"))


@cache
def declared_in(header):
    text = find_header(header).read_text()
    own = re.findall(r"\w+", "".join(re.findall(r"^concept .*?^ *};$|> concept .*?^ *};$", text, re.M | re.S)))
    return frozenset(own).union(*map(declared_in, re.findall(r'#include "(.+)"', text)))


def as_declared(name):
    """One axis stands for all three, and one side of a repack for both."""
    return {name, re.sub(r"^(by_)?x_", r"\1w_", name), re.sub(r"_[hd]$", "_w", name)}


@pytest.mark.parametrize("op", operations())
def test_every_trait_and_argument_is_declared(op):
    """The compiler checks the other way round."""
    missing = set()
    for example in operations()[op].examples():
        operands = getattr(getattr(example, "fused", None), "operands", ())
        for kernel in (*example.kernels(TARGETS["sm90"]), *example.kernels(TARGETS["gfx942"])):
            declared = frozenset(operands).union(*map(declared_in, kernel.headers()))
            traits = kernel.traits_source()
            names = re.findall(r"(\w+) =", traits)
            names += [name for step in kernel.entries.values() for name in step.arguments]
            missing |= {(kernel.family, name) for name in names if not as_declared(name) & declared}
    assert not missing


def test_only_arch_knows_the_platform():
    """The shims over other libraries are no part of the tile library."""
    exempt = (TILES / "arch", TILES.parent / "libraries")
    outside = [path for path in HEADERS if not any(map(path.is_relative_to, exempt))]
    assert [path.name for path in outside if re.search(r"^\s*#\s*if|\basm\b", path.read_text(), re.M)] == []


def test_the_tile_library_names_no_operation():
    names = re.compile(r"\bops/|(?<![a-z])(gemm|conv|convolution|attention|rotary|moe)(?![a-z])", re.I)
    found = {path.name: names.search(path.read_text()) for path in TILES.rglob("*.hpp")}
    assert {name: match[0] for name, match in found.items() if match} == {}
