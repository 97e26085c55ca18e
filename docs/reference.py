"""Writes docs/api.md and docs/commands.md from the docstrings and the commands: `make reference`."""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import click

import ckpt_service
from ckpt_service.actors.data.shard import DatasetShard
from ckpt_service.cli.main import main

PLUG_INS = ("transformers", "lightning", "accelerate", "torchtitan", "dcp")
NOTICE = "<!-- `make reference` writes this page from the code. Edit the docstrings instead. -->"
# Those that users are given, and never build.
GIVEN = ("PendingSave", "Version", "DatasetShard")


def type_name(annotation):
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"\b(?:\w+\.)+(\w+)", r"\1", text).replace("NoneType", "None")


def signature(name, function):
    """Write a call as it is declared, with one argument to a line if it is long."""
    found, parts = inspect.signature(function), []
    for one in (one for one in found.parameters.values() if one.name != "self"):
        if one.kind is one.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        part = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind, "") + one.name
        part += "" if one.annotation is one.empty else f": {type_name(one.annotation)}"
        default = re.sub(r"<Signals\.(\w+): \d+>", r"\1", repr(one.default)).replace("<factory>", "empty")
        parts.append(part + ("" if one.default is one.empty else f" = {default}"))
    is_plain = inspect.isclass(function) or found.return_annotation is found.empty
    result = "" if is_plain else f" -> {type_name(found.return_annotation)}"
    line = f"{name}({', '.join(parts)}){result}"
    return line if len(line) <= 100 else "\n".join([f"{name}(", *(f"    {part}," for part in parts), f"){result}"])


def prose(item):
    """Turn the sections of a docstring into lists."""
    text = re.sub(r"(?m)^(Args|Attributes):$", "", inspect.cleandoc(item.__doc__ or ""))
    text = re.sub(r"(?m)^    (\w+): ", r"- `\1`: ", re.sub(r"\n {8}", " ", text))
    return re.sub(r"\n{3,}", "\n\n", text)


def entry(name, item, level=2):
    is_given = name in GIVEN or name == "CheckpointError" or (inspect.isclass(item) and "__init__" not in vars(item))
    if dataclasses.is_dataclass(item) and name.endswith("Config"):
        is_given = True  # most of its fields are the framework's
    blocks = [f"{'#' * level} {name}"]
    blocks += [] if is_given else [f"```text\n{signature(name.rpartition('.')[2], item)}\n```"]
    blocks.append(prose(item))
    for member, value in vars(item).items() if inspect.isclass(item) else ():
        if member.startswith("_") or not getattr(value, "__doc__", None):
            continue
        if isinstance(value, property):
            kind = type_name(inspect.signature(value.fget).return_annotation)
            blocks += [f"### {name}.{member}", f"```text\n{member}: {kind}\n```", prose(value)]
        elif inspect.isfunction(value) or inspect.isclass(value):
            blocks.append(entry(f"{name}.{member}", value, 3))
    return "\n\n".join(blocks)


def python_page():
    first = ["Checkpointer", "Schedule", "Keep", "Staging", "Source"]
    names = first + sorted(set(ckpt_service.__all__) - set(first), key=str.lower)
    entries = [entry(name, getattr(ckpt_service, name)) for name in names]
    entries.append(entry("ray_train.checkpointer", ckpt_service.ray_train.checkpointer))
    entries.append(entry("ray_train.dataset_shard", ckpt_service.ray_train.dataset_shard))
    entries.append(entry("DatasetShard", DatasetShard, 3))
    for framework in PLUG_INS:
        module = import_module(f"ckpt_service.integrations.{framework}")
        entries += [entry(f"integrations.{framework}.{name}", getattr(module, name)) for name in module.__all__]
    opening = "These names are all in `ckpt_service`, and nothing else is public. [The guides](index.md) have examples."
    return "\n\n".join(["# Python reference", NOTICE, opening, *entries]) + "\n"


def command_page():
    def help_of(command, name, parent=None):
        context = click.Context(command, parent, name, terminal_width=100, **command.context_settings)
        return context, f"```text\n{command.get_help(context)}\n```"

    top, overview = help_of(main, "ckpt-service")
    entries = [f"## {name}\n\n{help_of(command, name, top)[1]}" for name, command in main.commands.items()]
    return "\n\n".join(["# Command reference", NOTICE, overview, *entries]) + "\n"


PAGES = {"api.md": python_page, "commands.md": command_page}

if __name__ == "__main__":
    for page, write in PAGES.items():
        Path(__file__).with_name(page).write_text(write())
