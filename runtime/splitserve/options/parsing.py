"""Turns flags and mappings into option dataclasses, and back.

A *root* is a dataclass whose fields are groups. A *group* is a dataclass whose fields are made by `option`. Users see
one flat list of names: `page_size` is `--page-size` on the command line and either spelling in a mapping. A root also
has `foreign_flags`: names that it knows from SGLang, and that set nothing. A server's root has `warnings` too.
"""

import argparse
import dataclasses
import difflib
import functools
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

from splitserve.errors import OptionError
from splitserve.options.sglang import ABBREVIATIONS, ForeignFlag
from splitserve.options.values import bare_type, flag_of, foreign_value, is_stand_in, option_value

Root = TypeVar("Root")


def option(
    default: Any,
    help: str,
    *,
    aliases: tuple[str, ...] = (),
    secret: bool = False,
    is_json: bool = False,
    stand_ins: tuple[str, ...] = (),
) -> Any:
    """Declare a field of a group. A default of `dataclasses.MISSING` makes it required.

    With `is_json` it holds the text of a JSON object, and a mapping may give the object itself. `stand_ins` are values
    of SGLang's that select the default, with a warning.
    """
    metadata = {"help": help, "aliases": aliases, "secret": secret, "is_json": is_json, "stand_ins": stand_ins}
    return dataclasses.field(default=default, metadata=metadata, repr=not secret)


def declared_options(root: Any) -> Sequence[tuple[dataclasses.Field[Any], dataclasses.Field[Any]]]:
    """Every option of `root`, as (the root's field for its group, the group's field for it)."""
    return _declared_options(root)


@functools.cache
def _declared_options(root: Any) -> Sequence[tuple[dataclasses.Field[Any], dataclasses.Field[Any]]]:
    groups = dataclasses.fields(root)
    return [(group, field) for group in groups for field in dataclasses.fields(typing.cast(type[Any], group.type))]


def foreign_flags(root: Any) -> list[ForeignFlag]:
    return [flag for flag in _known_names(root).values() if isinstance(flag, ForeignFlag)]


def canonical_name(root: type[Any], spelling: str) -> str:
    """The name that `spelling` stands for. An unknown one is refused, with the nearest known name."""
    return _look_up(root, spelling).name


def checked_value(root: type[Any], spelling: str, value: Any) -> Any:
    """One value on its own, in the one form that all its spellings share."""
    known = _look_up(root, spelling)
    return foreign_value(known, value) if isinstance(known, ForeignFlag) else option_value(known, value)


def from_mapping(root: type[Root], values: Mapping[str, Any]) -> Root:
    """Build and check `root`. Numbers and booleans may be given as strings, and None selects the default."""
    given = {canonical_name(root, name): checked_value(root, name, value) for name, value in values.items()}
    arguments: dict[str, dict[str, Any]] = {}
    for group, field in declared_options(root):
        group_arguments = arguments.setdefault(group.name, {})
        if field.name in given and not is_stand_in(field, given[field.name]):
            group_arguments[field.name] = given[field.name]
        elif field.default is dataclasses.MISSING:
            raise OptionError(f"{flag_of(field.name)} is required")
    group_types: dict[str, Any] = {group.name: group.type for group, _ in declared_options(root)}
    return root(**{name: group_types[name](**group_arguments) for name, group_arguments in arguments.items()})


def warnings_for(root: type[Any], values: Mapping[str, Any]) -> Iterator[str]:
    """A line for each of `values` that is accepted, but does nothing, or not what it does in SGLang."""
    for spelling, value in values.items():
        known = _look_up(root, spelling)
        if not isinstance(known, ForeignFlag):
            if is_stand_in(known, value):
                yield f"{flag_of(known.name)}: there is no {value} here, so the default is used"
        elif known.treatment == "ignored" and not known.is_neutral(foreign_value(known, value)):
            yield f"{flag_of(known.name)} has no effect: {known.reason}"
    yield from from_mapping(root, values).warnings()


def flatten(options: Any, *, with_secrets: bool = False) -> dict[str, Any]:
    """Every option's value by name: the inverse of `from_mapping`."""
    return {
        field.name: getattr(getattr(options, group.name), field.name)
        for group, field in declared_options(type(options))
        if with_secrets or not field.metadata["secret"]
    }


def add_flags(parser: argparse.ArgumentParser, root: type[Any]) -> None:
    """Give `parser` a flag per option. Only flags that the user passes reach the namespace."""
    sections = {group.name: parser.add_argument_group(group.name) for group in dataclasses.fields(root)}
    for group, field in declared_options(root):
        flags = [flag_of(name) for name in (field.name, *field.metadata["aliases"])]
        value_type = bare_type(field.type)
        settings: dict[str, Any] = {"help": describe(field).replace("%", "%%")}
        if value_type is bool:
            settings["action"] = "store_true"
        elif typing.get_origin(value_type) is Literal:
            settings["metavar"] = "{" + ",".join(map(str, typing.get_args(value_type))) + "}"
        elif typing.get_origin(value_type) is tuple:
            settings["nargs"] = "+"
        elif field.metadata["is_json"]:
            settings["metavar"] = "JSON"
        sections[group.name].add_argument(*flags, dest=field.name, default=argparse.SUPPRESS, **settings)
    shapes: dict[str, dict[str, Any]] = {"nothing": {"action": "store_true"}, "value": {}, "values": {"nargs": "*"}}
    for flag in foreign_flags(root):
        parser.add_argument(flag_of(flag.name), default=argparse.SUPPRESS, help=argparse.SUPPRESS, **shapes[flag.takes])


def given_values(root: Any, namespace: argparse.Namespace) -> dict[str, Any]:
    """What `add_flags` parsed, without the parser's other flags."""
    return {name: value for name, value in vars(namespace).items() if name in _known_names(root)}


def from_namespace(root: type[Root], namespace: argparse.Namespace) -> Root:
    return from_mapping(root, given_values(root, namespace))


def to_argv(root: type[Any], values: Mapping[str, Any]) -> list[str]:
    """The command line that sets `values`, each checked on its own."""
    argv: list[str] = []
    for spelling, raw_value in values.items():
        flag, value = flag_of(canonical_name(root, spelling)), checked_value(root, spelling, raw_value)
        if raw_value is None or value is None or value is False or value == ():
            continue
        if value is True:
            argv.append(flag)
        elif isinstance(value, tuple):
            items = [str(item) for item in value]
            if any(item.startswith("-") for item in items):
                raise OptionError(f"{flag}: an item of a list may not begin with a dash")
            argv += [flag, *items]
        else:
            # One word, so that a value which starts with a dash cannot pass for another flag.
            argv.append(f"{flag}={value}")
    return argv


def describe(field: dataclasses.Field[Any]) -> str:
    """An option's help text, with its default."""
    is_unset = any(field.default is no for no in (None, False, dataclasses.MISSING))
    has_default = not is_unset and field.default not in ((), "")
    return str(field.metadata["help"]) + (f" Default: {field.default}." if has_default else "")


@functools.cache
def _known_names(root: Any) -> dict[str, dataclasses.Field[Any] | ForeignFlag]:
    options = {name: field for _, field in declared_options(root) for name in (field.name, *field.metadata["aliases"])}
    return {**root.foreign_flags, **options}


def _look_up(root: Any, spelling: str) -> dataclasses.Field[Any] | ForeignFlag:
    names = _known_names(root)
    dashed = str(spelling).removeprefix("--").replace("_", "-")
    name = ABBREVIATIONS.get(dashed, dashed).replace("-", "_")
    if name in names:
        return names[name]
    nearest = difflib.get_close_matches(name, names, n=1)
    hint = f"; did you mean {nearest[0].replace('_', '-')!r}?" if nearest else ""
    raise OptionError(f"unknown option {spelling!r}{hint}")
