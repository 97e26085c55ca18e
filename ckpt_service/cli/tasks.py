"""Finding the task that `module:Name` or `file.py:Name` means."""

import ast
import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from ckpt_service.errors import CheckpointError


def find_task(reference: str, settings: Mapping[str, str]) -> Callable[[], Any]:
    """Import a task. `settings` become keyword arguments: Python literals where they are one, or else text."""
    where, _, name = reference.rpartition(":")
    if not where or not name:
        raise CheckpointError(f"give the task as module:Name or file.py:Name, not {reference!r}")
    if where.endswith(".py"):
        module = _load_file(where)
    else:
        module = _import(where)
    task = getattr(module, name, None)
    if not callable(task):
        raise CheckpointError(f"{where} defines no class or function {name}")
    arguments = {key: _literal(text) for key, text in settings.items()}
    try:
        inspect.signature(task).bind(**arguments)
    except TypeError as error:
        raise CheckpointError(f"cannot call {name}: {error}. Give its arguments with --set NAME=VALUE") from None
    return functools.partial(task, **arguments)


def _import(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise
        raise CheckpointError(f"there is no module {name} here or on the Python path") from None


def _load_file(path: str) -> ModuleType:
    from ray import cloudpickle

    path = os.path.abspath(os.path.expanduser(path))
    spec = importlib.util.spec_from_file_location("ckpt_service_task", path)
    if not os.path.isfile(path) or spec is None or spec.loader is None:
        raise CheckpointError(f"there is no file {path}")
    sys.path.insert(0, os.path.dirname(path))
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    # Workers on other nodes need not have the file.
    cloudpickle.register_pickle_by_value(module)
    return module


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
