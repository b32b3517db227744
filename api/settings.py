"""What an operator may change. Each field is read from the variable TILEPICK_ and its name in capitals."""

import os
from typing import Annotated, Self

from pydantic import Field, ValidationError

from ..dispatcher.records import Record
from ..kernels.errors import FieldError
from ..kernels.folding import SEVERAL


class Settings(Record):
    lease_s: Annotated[float, Field(gt=0, le=86_400)] = 60
    max_attempts: Annotated[int, Field(ge=1, le=1_000_000)] = 3
    max_misses: Annotated[int, Field(ge=0, le=10_000_000)] = 10_000
    range_after: Annotated[int, Field(ge=0, le=64)] = SEVERAL  # sizes of a layer that were missed; 0: never
    repay_s: Annotated[float, Field(ge=0, le=1e9)] = 1  # of GPU time at stake, for a size in a range to get its own job
    refit: bool = True  # whether this process may refit models

    @classmethod
    def from_environment(cls) -> Self:
        given = {name: value for name in cls.model_fields if (value := os.environ.get(f"TILEPICK_{name.upper()}"))}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            raise FieldError(f"TILEPICK_{str(first['loc'][0]).upper()}", first["msg"]) from None
