"""`--config FILE`: options as one YAML mapping."""

import re
from typing import Any

import yaml

from splitserve.errors import OptionError
from splitserve.options.parsing import canonical_name, checked_value
from splitserve.options.yaml_files import Loader, open_yaml, source_name

_NULL_TAG = "tag:yaml.org,2002:null"


class _ConfigLoader(Loader):
    """Takes `1e6` for a number, as JSON and YAML 1.2 do."""


_ConfigLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_config_file(root: type[Any], file: str) -> dict[str, Any]:
    """Each option of the file by its canonical name, checked on its own."""
    source = source_name(file)
    values: dict[str, Any] = {}
    with open_yaml(file, _ConfigLoader) as loader:
        for key, node in _entries(loader, source):
            try:
                if not isinstance(key, yaml.ScalarNode):
                    raise OptionError("expected an option's name")
                if (name := canonical_name(root, key.value)) in values:
                    raise OptionError(f"{key.value!r} is set twice")
                if node.tag == _NULL_TAG and not node.value:
                    # Such as a key that a template left out: the default would be a server that is open to all.
                    raise OptionError(f"{key.value!r} has no value; write null for its default")
                values[name] = checked_value(root, name, _value_of(loader, node))
            except OptionError as error:
                raise OptionError(f"{source}:{key.start_mark.line + 1}: {error}") from None
    return values


def _entries(loader: Loader, source: str) -> list[tuple[yaml.Node, yaml.Node]]:
    documents = []
    while loader.check_node():
        if (node := loader.get_node()) is not None and node.tag != _NULL_TAG:
            documents.append(node)
    match documents:
        case []:
            return []
        case [yaml.MappingNode() as mapping]:
            loader.flatten_mapping(mapping)
            return list(mapping.value)
    raise OptionError(f"{source}:{documents[-1].start_mark.line + 1}: expected one mapping, such as `port: 30000`")


def _value_of(loader: Loader, node: yaml.Node) -> Any:
    """Scalars stay text, as on a command line: YAML would make 1.1 of the name `1.10`, and 8 of the revision `010`."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == _NULL_TAG else loader.construct_text(node)
    return loader.construct_document(node)
