"""A plug-in that gives vLLM the load format and the weight-transfer backend ``"ckptfast"``.

vLLM finds it through the entry-point group ``vllm.general_plugins``. See
docs/reference/frameworks/vllm.md.
"""

import functools
import logging

__all__ = ["register"]


@functools.cache
def register() -> None:
    """Register both with vLLM, once. Every vLLM process calls this, so it never raises."""
    try:
        from ckptfast.integrations.vllm import plugin

        plugin.register()
    except Exception as error:
        logging.getLogger("ckptfast").warning(
            "vLLM will run without the load format and the weight-transfer backend 'ckptfast', "
            "which are written for vLLM 0.32 and do not fit this one: %r",
            error,
        )
