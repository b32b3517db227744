"""The vLLM plug-in. vLLM imports this in each of its processes, so it costs nothing until TILEPICK_VLLM is set."""

import logging
import os
from functools import cache

VARIABLE = "TILEPICK_VLLM"

LOG = logging.getLogger("vllm.tilepick")  # under vLLM's logger, whose format and level it takes


@cache
def tell_left(what: str, reason: str) -> None:
    """Once, of what is found to be vLLM's only after the account at the start."""
    LOG.info("tilepick leaves %s to vLLM: %s", what, reason)


def register() -> None:
    """The entry point of the group `vllm.general_plugins`."""
    if not os.environ.get(VARIABLE):
        return
    from ...kernels import vllm_engine

    if not vllm_engine.is_tested():
        LOG.warning(
            "tilepick is off: it is made for vLLM %s, and this is %s", vllm_engine.TESTED_RELEASE, vllm_engine.release()
        )
        return
    from .layers import register_layers

    register_layers()
