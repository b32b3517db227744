"""Command lines and profile entries in logs."""

import re
from collections.abc import Iterator, Mapping

from . import values

_ENTRY = re.compile(r"""(?<!\w)(\w{1,40}):\s*["']?([^,}"']*)""")


def command_options(text: str, short: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each option's long name in lower case, with its value; `true` for one that has none."""
    words = [word.strip("\"',") for word in re.split(r"\s[#|>]|;|&&", text, maxsplit=1)[0].split()]
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        if word.startswith("-") and not values.is_number(word):
            name, equals, value = word.lstrip("-").partition("=")
            if not equals:
                value = following if values.is_number(following) or not following.startswith("-") else "true"
            name = short.get(name, name).lower()
            yield short.get(name, name) if len(name) > 1 else name, value


def profile_entry(text: str) -> dict[str, str]:
    """The pairs of a one-line YAML mapping."""
    return {name.lower(): value.strip() for name, value in _ENTRY.findall(text)}
