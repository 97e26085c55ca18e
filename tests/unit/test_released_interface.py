"""All that the user docs of a release have shown is still there.

`python -m tests.unit.test_released_interface` describes the present interface, for a new release's fixture.
"""

import inspect
import json
import pickle
from importlib import import_module
from pathlib import Path

import pytest

import ckpt_service
from ckpt_service.cli.main import main
from docs.reference import GIVEN, PLUG_INS

# The fixtures record these too, but no release has documented them.
INTERNAL = {
    "Keep.keeps_all",
    "BudgetError",
    "DamageError",
    "GoneError",
    "MismatchError",
    "MissingError",
    "ServiceError",
    "SilenceError",
    "SpoiledError",
    "StorageError",
    "SupersededError",
    "VanishedError",
}
# Defaults that have changed on purpose. A program that gives the argument gets what it did.
NEW_DEFAULTS = {("TrainerGroup", "step_timeout_s"): "None"}  # a fixed limit would end a long evaluation
FIXTURES = sorted((Path(__file__).parents[1] / "fixtures").glob("interface-*.json"))


def documented(recorded):
    return {name: item for name, item in recorded.items() if name not in INTERNAL}


def arguments(function):
    """Each one's name, whether it may be given by position, and its default."""
    found = inspect.signature(function).parameters.values()
    return [[item.name, item.kind.name, None if item.default is item.empty else repr(item.default)] for item in found]


def describe():
    of_ray_train = ("checkpointer", "dataset_shard")
    calls = {f"ray_train.{name}": arguments(getattr(ckpt_service.ray_train, name)) for name in of_ray_train}
    items = {name: getattr(ckpt_service, name) for name in set(ckpt_service.__all__) - {"CheckpointError"}}
    for framework in PLUG_INS:
        module = import_module(f"ckpt_service.integrations.{framework}")
        items |= {f"integrations.{framework}.{name}": getattr(module, name) for name in module.__all__}
    for name, item in items.items():
        calls[name] = [] if name in GIVEN else arguments(item)
        # A plug-in's methods are its framework's.
        for member, value in vars(item).items() if inspect.isclass(item) and "." not in name else ():
            if member in ("__enter__", "__iter__", "__len__") or not member.startswith("_"):
                calls[f"{name}.{member}"] = arguments(value) if inspect.isfunction(value) else []
    flags = {
        name: [flag for item in command.params for flag in (*item.opts, *item.secondary_opts)]
        for name, command in main.commands.items()
    }
    exported = {name: getattr(ckpt_service, name) for name in ckpt_service.__all__}
    kinds = {name: kind for name, kind in exported.items() if inspect.isclass(kind) and issubclass(kind, Exception)}
    bases = {name: [base.__name__ for base in kind.__mro__[1:-3]] for name, kind in kinds.items()}
    return {"calls": documented(calls), "commands": flags, "errors": bases}


@pytest.mark.parametrize("file", FIXTURES, ids=[file.stem for file in FIXTURES])
def test_every_released_name_argument_command_flag_and_error_still_works(file):
    released = json.loads(file.read_text())
    now = describe()
    for name, recorded in documented(released["calls"]).items():
        before = [[argument, kind, NEW_DEFAULTS.get((name, argument), default)] for argument, kind, default in recorded]
        after = now["calls"][name]
        assert [item for item in after if item in before] == before, name
        positional = [item for item in before if item[1] == "POSITIONAL_OR_KEYWORD"]
        assert after[: len(positional)] == positional, name
        assert all(default is not None for *_, default in (item for item in after if item not in before)), name
    for name, flags in released["commands"].items():
        assert set(flags) <= set(now["commands"][name]), name
    for name, bases in documented(released["errors"]).items():
        error = getattr(ckpt_service, name)("the cause")
        assert str(pickle.loads(pickle.dumps(error))) == "the cause"
        assert all(isinstance(error, getattr(ckpt_service, base)) for base in bases)


if __name__ == "__main__":
    parts = [
        f'"{part}": {{\n'
        + ",\n".join(f'  "{name}": {json.dumps(item)}' for name, item in sorted(items.items()))
        + "\n}"
        for part, items in describe().items()
    ]
    print("{" + ",\n".join(parts) + "}")
