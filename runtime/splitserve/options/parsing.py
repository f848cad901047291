"""Turns flags and mappings into option dataclasses, and back.

A *root* is a dataclass whose fields are groups. A *group* is a dataclass whose fields are made by `option`. Users see
one flat list of names: `page_size` is `--page-size` on the command line and either spelling in a mapping.
"""

import argparse
import dataclasses
import difflib
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from splitserve.errors import OptionError

Root = TypeVar("Root")


def option(default: Any, help: str, *, aliases: tuple[str, ...] = (), secret: bool = False) -> Any:
    """Declare a field of a group. A default of `dataclasses.MISSING` makes it required."""
    metadata = {"help": help, "aliases": aliases, "secret": secret}
    return dataclasses.field(default=default, metadata=metadata, repr=not secret)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def declared_options(root: type[Any]) -> Iterator[tuple[dataclasses.Field[Any], dataclasses.Field[Any]]]:
    """Every option of `root`, as (the root's field for its group, the group's field for it)."""
    for group in dataclasses.fields(root):
        for field in dataclasses.fields(typing.cast(type[Any], group.type)):
            yield group, field


def canonical_name(root: type[Any], spelling: str) -> str:
    """The field name that `spelling` stands for. An unknown one is refused, with the nearest known name."""
    names = {
        name: field.name for _, field in declared_options(root) for name in (field.name, *field.metadata["aliases"])
    }
    name = spelling.removeprefix("--").replace("-", "_")
    if name in names:
        return names[name]
    nearest = difflib.get_close_matches(name, names, n=1)
    hint = f"; did you mean {nearest[0].replace('_', '-')!r}?" if nearest else ""
    raise OptionError(f"unknown option {spelling!r}{hint}")


def from_mapping(root: type[Root], values: Mapping[str, Any]) -> Root:
    """Build and check `root`. Numbers and booleans may be given as strings."""
    given = {canonical_name(root, spelling): value for spelling, value in values.items()}
    arguments: dict[str, dict[str, Any]] = {}
    for group, field in declared_options(root):
        group_arguments = arguments.setdefault(group.name, {})
        if field.name in given:
            group_arguments[field.name] = _convert(field, given[field.name])
        elif field.default is dataclasses.MISSING:
            raise OptionError(f"{flag_of(field.name)} is required")
    group_types = typing.get_type_hints(root)
    return root(**{name: group_types[name](**group_arguments) for name, group_arguments in arguments.items()})


def flatten(options: Any, *, with_secrets: bool = False) -> dict[str, Any]:
    """Every option's value by name: the inverse of `from_mapping`."""
    return {
        field.name: getattr(getattr(options, group.name), field.name)
        for group, field in declared_options(type(options))
        if with_secrets or not field.metadata["secret"]
    }


def add_flags(parser: argparse.ArgumentParser, root: type[Any]) -> None:
    """Give `parser` a flag per option. Only flags that the user passes reach the namespace."""
    sections = {name: parser.add_argument_group(name) for name in typing.get_type_hints(root)}
    for group, field in declared_options(root):
        flags = [flag_of(name) for name in (field.name, *field.metadata["aliases"])]
        value_type = _bare_type(field.type)
        settings: dict[str, Any] = {"help": describe(field).replace("%", "%%")}
        if value_type is bool:
            settings["action"] = "store_true"
        elif typing.get_origin(value_type) is Literal:
            settings["metavar"] = "{" + ",".join(typing.get_args(value_type)) + "}"
        elif typing.get_origin(value_type) is tuple:
            settings["nargs"] = "+"
        sections[group.name].add_argument(*flags, dest=field.name, default=argparse.SUPPRESS, **settings)


def from_namespace(root: type[Root], namespace: argparse.Namespace) -> Root:
    """Build `root` from what `add_flags` parsed, ignoring the parser's other flags."""
    names = {field.name for _, field in declared_options(root)}
    return from_mapping(root, {name: value for name, value in vars(namespace).items() if name in names})


def to_argv(root: type[Any], values: Mapping[str, Any]) -> list[str]:
    """The command line that sets `values`, each checked on its own."""
    fields = {field.name: field for _, field in declared_options(root)}
    argv: list[str] = []
    for spelling, raw_value in values.items():
        field = fields[canonical_name(root, spelling)]
        value = _convert(field, raw_value)
        if value is True:
            argv.append(flag_of(field.name))
        elif isinstance(value, tuple):
            argv += [flag_of(field.name), *map(str, value)]
        elif value is not None and value is not False:
            # One word, so that a value which starts with a dash cannot pass for another flag.
            argv.append(f"{flag_of(field.name)}={value}")
    return argv


def describe(field: dataclasses.Field[Any]) -> str:
    """An option's help text, with its default."""
    has_default = not any(field.default is nothing for nothing in (None, False, dataclasses.MISSING))
    return str(field.metadata["help"]) + (f" Default: {field.default}." if has_default else "")


def _convert(field: dataclasses.Field[Any], value: Any) -> Any:
    value_type = _bare_type(field.type)
    if typing.get_origin(value_type) is Literal:
        # YAML reads the choice `null` as None.
        value = "null" if value is None and "null" in typing.get_args(value_type) else value
        expected = "expected one of " + ", ".join(typing.get_args(value_type))
    else:
        expected = None
    try:
        return msgspec.convert(value, field.type, strict=False)
    except msgspec.ValidationError as error:
        shown = "the value" if field.metadata["secret"] else repr(value)
        raise OptionError(f"{flag_of(field.name)}: {shown} is not valid: {expected or error}") from None


def _bare_type(annotation: Any) -> Any:
    """`annotation` without its constraints and without `| None`."""
    origin = typing.get_origin(annotation)
    if origin is Annotated or origin in (typing.Union, types.UnionType):
        return _bare_type(typing.get_args(annotation)[0])
    return annotation
