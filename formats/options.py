"""What a file does not say, and its reader must be told."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..kernels.errors import FieldError

MAX_BYTES = 4 << 30
DEFAULT_DTYPE = "bf16"


def parse_tokens(text: str | None) -> tuple[tuple[int, int], ...]:
    steps = []
    for part in text.split(",") if text is not None else ():
        match = re.fullmatch(r" *([1-9][0-9]{0,9})(?:\.\.([1-9][0-9]{0,9}))?", part)
        if match is None or int(match[1]) > int(match[2] or match[1]):
            raise FieldError("tokens", f"{part[:80]!r} is no size or range, as in 1,16,2048 or 1..8192")
        steps.append((int(match[1]), int(match[2] or match[1])))
    return tuple(steps)


@dataclass(frozen=True, slots=True)
class Options:
    device: str | None = None  # several, joined by commas, for a file whose rows give only a unit count
    dtype: str | None = None  # for rows that name none
    layout: str | None = None  # likewise
    aiter_table: str | None = None  # such as a8w8_blockscale, where the file's name does not say
    tensor_parallel: int = 1
    expert_parallel: bool = False  # those GPUs have whole experts, and not a slice of each
    engine: str = "plain"  # whose calls a model's layers become
    tokens: tuple[int | tuple[int, int], ...] = ()  # a model's steps: sizes, or the ends of ranges
    context: int = 4096  # the keys that a model attends to in decode
    fp8_cache: bool = False  # a model's KV cache is in fp8, whatever its checkpoint says
    untrusted: bool = False  # a config may neither load Transformers nor have its regular expressions run
    fields: Mapping[str, str] = field(default_factory=dict)  # of problems that a file gives only in part
    max_bytes: int = MAX_BYTES  # after decompression
    progress: Callable[[int], None] | None = None  # called with the bytes of the file read so far
