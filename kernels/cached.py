"""A property that is worked out once."""

from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

T = TypeVar("T")


class cached(cached_property[T]):
    """Without the lock that Python 3.11 takes, which is slow, shared by all objects, and can be held across a fork."""

    if not TYPE_CHECKING:

        def __get__(self, instance, owner=None):
            return self if instance is None else instance.__dict__.setdefault(self.attrname, self.func(instance))
