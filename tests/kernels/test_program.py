"""An instance's source hash follows its traits, its flags and the source that it includes, and nothing else."""

import shutil
from dataclasses import replace

import pytest

from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.targets import TARGETS
from tilepick.kernels.toolchain import program

KERNEL = Gemm.examples()[0].kernels(TARGETS["x86v3"])[0]


@pytest.fixture
def hash_after_editing(tmp_path, monkeypatch):
    tiles = shutil.copytree(program.TILES.parent, tmp_path / "kernels") / "tiles"
    monkeypatch.setattr(program, "TILES", tiles)

    def edit(header):
        with program.find_header(header).open("a") as file:
            file.write("// edited\n")
        program._digest.cache_clear()
        return replace(KERNEL).source_hash

    yield edit
    program._digest.cache_clear()


def test_only_included_headers_count(hash_after_editing):
    before = replace(KERNEL).source_hash
    assert hash_after_editing("ops/attention/tiled.hpp") == before
    assert hash_after_editing("ops/gemm/reference.hpp") == before
    assert hash_after_editing("core.hpp") != before


def test_traits_and_targets_count():
    variants = [
        KERNEL,
        replace(KERNEL, split_k=2),
        replace(KERNEL, split_k=4),
        replace(KERNEL, target=TARGETS["arm64"]),
    ]
    assert len({kernel.id for kernel in variants}) == 4


def test_a_launch_argument_needs_no_code_of_its_own():
    assert replace(KERNEL, split_k=2).program.id == replace(KERNEL, split_k=4).program.id
