"""The arguments of `splitserve.Engine`, which are those of a server that has no port."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from splitserve.errors import OptionError
from splitserve.options import ServeOptions, from_mapping
from splitserve.options.parsing import canonical_name, declared_options, warnings_for

SERVER_ONLY_GROUPS = ("http", "health", "cluster", "handoff", "metrics", "trace")


def read_engine_options(server_args: object, keywords: Mapping[str, Any]) -> ServeOptions:
    """Keywords win over `server_args`."""
    given = {canonical_name(ServeOptions, name): value for name, value in [*_items_of(server_args), *keywords.items()]}
    given = {name: value for name, value in given.items() if value is not None}
    for group, field in declared_options(ServeOptions):
        if group.name in SERVER_ONLY_GROUPS and field.name in given:
            raise OptionError(f"{field.name} is an option of servers, and the offline engine listens on no port")
    options = from_mapping(ServeOptions, {"log_level": "error", **given})
    if options.parallel.nnodes > 1:
        raise OptionError("nnodes is an option of servers, and the offline engine listens on no port")
    for warning in warnings_for(ServeOptions, given):
        warnings.warn(warning, stacklevel=3)
    return options


def _items_of(server_args: object) -> list[tuple[str, Any]]:
    if server_args is None:
        return []
    if isinstance(server_args, Mapping):
        return list(server_args.items())
    if dataclasses.is_dataclass(server_args):  # like SGLang's own, whose defaults are not ours
        values = [(field, getattr(server_args, field.name)) for field in dataclasses.fields(server_args)]
        return [(field.name, value) for field, value in values if value != _default_of(field)]
    if hasattr(server_args, "__dict__"):
        return list(vars(server_args).items())
    raise OptionError(f"server_args: expected a mapping, a dataclass or a namespace, not {type(server_args).__name__}")


def _default_of(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
