"""The header: the fixed parts beside this module, around the tables of the devices' instances and problems."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ...kernels.cache import CodeCache
from ...kernels.device import BRAND_MARKS, BRAND_WORDS, LONGEST_MODEL, MODEL_ALIASES
from .choices import Tables
from .cmake import platform_macro
from .structs import Struct, literal, struct_names

_PARTS = Path(__file__).parent
_EMBEDDED = "const char* embedded_code(const char* file);"
_NOT_EMBEDDED = "inline const char* embedded_code(const char*) { return nullptr; }"
_LONE_DEVICE = """
inline constexpr const char *device_name = "{}", *toolchain = "{}";

template <class Problem> auto select(const Problem& problem, i64 max_workspace_bytes = INT64_MAX) {{
  return select_on(devices()[0], problem, max_workspace_bytes);
}}"""


class CodeFile(NamedTuple):
    name: str
    content: bytes
    platform: str


class Header:
    def __init__(
        self, tables: Tables, files: Mapping[str, CodeFile], cache: CodeCache, namespace: str, *, embed: bool
    ) -> None:
        """`files` are by program id."""
        self._tables, self._files, self._namespace, self._embed = tables, files, namespace, embed
        held = dict.fromkeys((row.device, row.kernel) for rows in tables.values() for row in rows)
        self._places = {each: at for at, each in enumerate(held)}
        self._toolchains = {device: literal(cache.toolchain(device.target)) for device, _ in held}
        self.platforms = list(dict.fromkeys(device.target.platform for device in self._toolchains))

    def lines(self) -> Iterator[str]:
        yield f"// For {', '.join(device.name for device in self._toolchains)}. C++17."
        yield "#pragma once"
        for name in ("plan", "row_tree", "planner"):
            yield from self._part(name)
        yield from self._inside(self._data())
        yield "\n// Define this to select with no GPU headers."
        yield "#ifndef TILEPICK_NO_LAUNCHER"
        yield from self._inside(self._loading_constants())
        yield from self._part("loading")
        yield from self._launchers()
        yield "#endif"

    def _data(self) -> Iterator[str]:
        yield "inline const std::vector<Device>& devices() {\n  static const std::vector<Device> all = {"
        for device, toolchain in self._toolchains.items():
            yield f'    {{"{device.name}", "{device.arch}", {device.units}, "{device.model}", "{toolchain}"}},'
        yield "  };\n  return all;\n}"
        if len(self._toolchains) == 1:
            yield from (_LONE_DEVICE.format(device.name, toolchain) for device, toolchain in self._toolchains.items())
        yield "\ninline const std::vector<Instance>& instances() {\n  static const std::vector<Instance> all = {"
        for device, kernel in self._places:
            entries = ", ".join(f'{{"{step.symbol}", {step.shared_bytes}}}' for step in kernel.entries.values())
            file = self._files[kernel.program.id]
            code = f'"{file.name}", {len(file.content)}, {zlib.crc32(file.content)}u'
            owner = f"&devices()[{list(self._toolchains).index(device)}]"
            yield f'    {{"{literal(kernel.name)}", "{kernel.id}", {code}, {{{entries}}}, {owner}}},'
        yield "  };\n  return all;\n}"
        for variant, name in struct_names(self._tables).items():
            yield from Struct(name, variant, self._tables[variant]).lines(self._places)

    def _loading_constants(self) -> Iterator[str]:
        aliases = ", ".join(map(_strings, MODEL_ALIASES.items()))
        yield f"inline constexpr bool code_is_embedded = {str(self._embed).lower()};"
        yield f"inline constexpr const char* brand_marks[] = {_strings(BRAND_MARKS)};"
        yield f"inline constexpr const char* brand_words[] = {_strings(BRAND_WORDS)};"
        yield f"inline constexpr const char* model_aliases[][2] = {{{aliases}}};"
        yield f"inline constexpr size_t longest_model = {LONGEST_MODEL};"

    def _launchers(self) -> Iterator[str]:
        """Each in a namespace of its own, so that one program may have two, in different source files."""
        several = len(self.platforms) > 1
        for at, platform in enumerate(self.platforms):
            if several:
                yield f"\n#{'elif' if at else 'if'} defined({platform_macro(platform)})"
            inner = f"on_{platform}"
            yield from self._inside([_EMBEDDED if self._embed else _NOT_EMBEDDED], inner)
            yield from self._part(platform, inner)
            yield from self._part("launcher", inner)
        if several:
            macros = ", ".join(map(platform_macro, self.platforms))
            yield f'#else\n#error "define one of {macros} and TILEPICK_NO_LAUNCHER"\n#endif'

    def _part(self, name: str, inner: str = "") -> Iterator[str]:
        """A part has its includes, a blank line, and what goes in the namespace."""
        includes, _, rest = (_PARTS / f"{name}.hpp").read_text(encoding="utf-8").partition("\n\n")
        yield f"\n{includes}"
        yield from self._inside([rest.rstrip()], inner)

    def _inside(self, lines: Iterable[str], inner: str = "") -> Iterator[str]:
        yield f"\nnamespace {self._namespace} {{" + (f"\ninline namespace {inner} {{\n" if inner else "\n")
        yield from lines
        yield ("\n}\n" if inner else "\n") + f"}}  // namespace {self._namespace}"


def _strings(words: Iterable[str]) -> str:
    return "{" + ", ".join(f'"{word}"' for word in words) + "}"
