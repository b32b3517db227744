"""The host's half of `fast_grouped_order` in schedulers/order.hpp."""

from ..arithmetic import minimum
from ..launch import Argument, reciprocal


def fast_grouped_order(groups_m: int, groups_n: int, band: int) -> dict[str, Argument]:
    """Its arguments, for a grid of tiles or of their groups."""
    band = minimum(band, groups_m)
    divisors = {"batch": groups_m * groups_n, "band": band * groups_n, "height": band}
    divisors["last_height"] = groups_m % band or band
    reciprocals = {f"by_{name}": reciprocal(divisor) for name, divisor in divisors.items()}
    sizes = {"groups_m": groups_m, "band": band, "per_batch": divisors["batch"], "per_band": divisors["band"]}
    return {**sizes, **reciprocals}
