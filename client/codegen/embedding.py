"""Code objects as a C++ source file, so that a program carries its own kernels."""

from collections.abc import Iterator, Mapping

_LINE_BYTES = 4096
# String literals compile many times faster than lists of numbers. An octal escape ends after three digits.
_ESCAPES = [chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in range(256)]


def source_name(namespace: str, platform: str) -> str:
    return f"{namespace}_{platform}.cpp"


def source(namespace: str, platform: str, files: Mapping[str, bytes]) -> Iterator[str]:
    """Defines `embedded_code`, which finds a code object by its file's name, and so by its hash."""
    yield "#include <cstring>\n"
    for at, content in enumerate(files.values()):
        yield f"alignas(64) static const char code_{at}[] ="
        for start in range(0, len(content), _LINE_BYTES):
            yield '"' + "".join(map(_ESCAPES.__getitem__, content[start : start + _LINE_BYTES])) + '"'
        yield ";"
    yield f"\nnamespace {namespace} {{\ninline namespace on_{platform} {{"
    yield "const char* embedded_code(const char* file) {"
    yield from (f'  if (!std::strcmp(file, "{name}")) return code_{at};' for at, name in enumerate(files))
    yield "  return nullptr;\n}\n}\n}"
