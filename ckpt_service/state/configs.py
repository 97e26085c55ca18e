"""Plain data that describes a model's sizes, and so must not be taken back once the model has been resized."""

from argparse import Namespace
from collections.abc import Callable, Collection
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

from ckpt_service.format import Shape

# The fields by which a dict or JSON is known for the config of a model of Transformers, Diffusers or PEFT.
_OF_A_CONFIG = ("transformers_version", "_class_name", "peft_type")


def with_live_sizes(
    saved: Any, live: Any, resized: Collection[tuple[Shape, Shape]], kept: Callable[[str], None]
) -> Any:
    """Change saved plain data so that it describes the resized model, and tell `kept` where.

    A library's config is the live one as a whole. Elsewhere it is each number that has changed just as a dimension has.
    """
    sizes = {pair for was, now in resized for pair in zip(was, now, strict=True) if pair[0] != pair[1]}

    def visit(was: Any, now: Any, path: str) -> Any:
        is_size = type(was) is type(now) is int and (was, now) in sizes
        if is_size or (_is_config(now) and repr(was) != repr(now)):
            kept(path)
            return now
        theirs = _fields_of(was)
        own = _fields_of(now)
        for name in [name for name in theirs if name in own]:
            theirs[name] = visit(theirs[name], own[name], f"{path}[{name!r}]")
        return was

    return visit(saved, live, "")


def _fields_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, Namespace | SimpleNamespace) or (is_dataclass(value) and not isinstance(value, type)):
        return getattr(value, "__dict__", {})
    return {}


def _is_config(value: Any) -> bool:
    if isinstance(value, dict):
        return any(field in value for field in _OF_A_CONFIG)
    if isinstance(value, str):
        return any(f'"{field}":' in value for field in _OF_A_CONFIG)
    return hasattr(value, "to_json_string") or hasattr(value, "peft_type")
