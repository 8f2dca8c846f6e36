"""Converts OmegaConf containers to and from plain ones. OmegaConf is optional."""

from __future__ import annotations

import sys
from typing import Any

from ckptfast.errors import UnsupportedTypeError, leave_out, warn
from ckptfast.tree.refusal import Refusal

_FLAGS = ("struct", "readonly")


def is_config(value: object) -> bool:
    """Return whether a value is an OmegaConf container, without importing OmegaConf."""
    omegaconf = sys.modules.get("omegaconf")
    return omegaconf is not None and isinstance(value, omegaconf.Container)


def split_config(config: Any) -> tuple[Any, dict[str, Any]]:
    """Return a config as plain containers, and its ``struct`` and ``readonly`` flags.

    Interpolations are resolved only if the config has a parent, to which they could point.
    """
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        plain = OmegaConf.to_container(config, resolve=config._get_parent() is not None)
    except OmegaConfBaseException as error:
        raise Refusal(
            f"it is part of a larger config and does not resolve ({error}). Save the whole config."
        ) from error
    if not isinstance(plain, dict | list | tuple):
        raise Refusal(f"the config has no content but {plain!r}. Save that value instead.")
    return plain, {flag: config._get_flag(flag) for flag in _FLAGS}


def join_config(plain: Any, flags: dict[str, Any]) -> Any:
    """Rebuild a config from containers and flags. Without OmegaConf, return the containers."""
    if type(plain) not in (dict, list, tuple):  # A string would be parsed as YAML.
        raise ValueError("it does not wrap a container")
    if not all(isinstance(flags[flag], bool | None) for flag in _FLAGS):
        raise ValueError("its flags are not booleans")
    try:
        from omegaconf import OmegaConf
    except ImportError:
        if _needs_omegaconf(plain):
            raise UnsupportedTypeError(
                "it is a config with interpolations or missing values, which only omegaconf can "
                f"resolve. Install omegaconf, or {leave_out()}."
            ) from None
        warn("omegaconf is not installed, so a saved config is loaded as plain dicts and lists.")
        return plain
    config = OmegaConf.create(plain, flags={"allow_objects": True})
    config._set_flag("allow_objects", None if _is_primitive(plain) else True)
    for flag in _FLAGS:
        config._set_flag(flag, flags[flag])
    return config


def _needs_omegaconf(value: Any) -> bool:
    """Return whether plain containers have an interpolation or the missing value ``???``."""
    if type(value) in (dict, list, tuple):
        return any(map(_needs_omegaconf, value.values() if type(value) is dict else value))
    return type(value) is str and ("${" in value or value == "???")


def _is_primitive(value: Any) -> bool:
    """Return whether OmegaConf accepts all values in plain containers without ``allow_objects``."""
    from omegaconf._utils import is_primitive_type_annotation

    if type(value) in (dict, list, tuple):
        return all(map(_is_primitive, value.values() if type(value) is dict else value))
    return is_primitive_type_annotation(type(value))
