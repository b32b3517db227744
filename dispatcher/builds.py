"""Which source compiles to which code. With these facts a reader that has no compiler can tell if a result holds."""

import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple


class Build(NamedTuple):
    """One of our instances, as some node compiled it."""

    instance: str  # its id
    source_hash: str
    toolchain: str
    code_hash: str  # a `Code.key`; empty: not known
    node: str = ""
    release: str = ""  # of the kernels that launched it, if it was measured and that is known

    def under(self, toolchain: str) -> bool:
        """A node with both a bundle and a compiler joins their names with a plus."""
        return toolchain == self.toolchain or not set(toolchain.split("+")).isdisjoint(self.toolchain.split("+"))


Builds = Mapping[str, frozenset[Build]]  # by instance


def tag(digest: str) -> int:
    """The 32 bits that a snapshot keeps of a result's hash. 0: there is none."""
    return zlib.crc32(digest.encode())


def code_tag(code_hash: str, launch_hash: str, source_hash: str) -> int:
    """A result of 0.1.0 goes by its source, which is all that that release's snapshot files say of its code."""
    return tag(source_hash if source_hash and not launch_hash else code_hash.partition(":")[0])


def launch_tag(launch_hash: str) -> int:
    return tag(launch_hash.partition(":")[0])


def extended(builds: Builds, more: Iterable[Build]) -> Builds:
    """The very same mapping if nothing is new."""
    fresh: dict[str, set[Build]] = {}
    for build in more:
        if build not in builds.get(build.instance, ()):
            fresh.setdefault(build.instance, set()).add(build)
    if not fresh:
        return builds
    return {**builds, **{name: builds.get(name, frozenset()) | added for name, added in fresh.items()}}


def code_hashes(builds: Collection[Build], source_hash: str, toolchain: str) -> list[str]:
    """What the source is known to compile to. There is more than one only if two nodes disagree."""
    return sorted({b.code_hash for b in builds if b.source_hash == source_hash and b.code_hash and b.under(toolchain)})


def code_tags(builds: Collection[Build], source_hash: str, toolchain: str) -> frozenset[int]:
    """The tag of every result that ran what this source compiles to."""
    codes = {part for key in code_hashes(builds, source_hash, toolchain) for part in key.split(":")}
    sources = {source_hash}
    # One release may have had the same file as 0.1.0, and the next the same machine code as that one.
    while same := [b for b in builds if b.source_hash not in sources and not codes.isdisjoint(b.code_hash.split(":"))]:
        sources |= {build.source_hash for build in same}
        codes |= {part for build in same for part in build.code_hash.split(":")}
    return frozenset(map(tag, sources | codes))
