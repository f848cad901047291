"""Reads YAML or JSON as people save it, and points at the line of a mistake."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from splitserve.errors import StartupError


class Loader(yaml.SafeLoader):
    """Reads as Kubernetes does: keys and dates are text, and a key may not repeat."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} appears twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}

    def construct_text(self, node: Any) -> str:
        try:
            # JSON escapes an emoji as two halves, which PyYAML leaves apart.
            return str(self.construct_scalar(node)).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise yaml.MarkedYAMLError(problem="an escape is half a character", problem_mark=node.start_mark) from None


for _tag in ("str", "timestamp", "value"):  # the last is a lone `=`
    Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", Loader.construct_text)


def source_name(file: str) -> str:
    return "standard input" if file == "-" else file


@contextlib.contextmanager
def open_yaml(file: str, loader_type: type[Loader] = Loader) -> Iterator[Loader]:
    """A loader for `file` (`-` is standard input). Whatever is wrong with it leaves the block as a `StartupError`."""
    source = source_name(file)
    text = _read_text(file, source)
    try:
        with _one_line_errors(source):
            yield loader_type(text)
    except StartupError as error:
        if (position := text.find("\N{NO-BREAK SPACE}")) < 0:
            raise
        # Text copied from a web page has these, and no editor shows them.
        line = text.count("\n", 0, position) + 1
        raise type(error)(f"{error} (line {line} has a no-break space, which YAML does not take for a space)") from None


@contextlib.contextmanager
def _one_line_errors(source: str) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        opened = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise StartupError(f"{source}{line}: not valid YAML: {error.problem}{opened}") from None
    except yaml.YAMLError as error:
        raise StartupError(f"{source}: not valid YAML: {str(error).splitlines()[0]}") from None


def _read_text(file: str, source: str) -> str:
    try:
        data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise StartupError(f"cannot read {source}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise StartupError(f"{source}:{line}: not valid {error.encoding}; save the file as UTF-8") from None
    try:
        json.loads(text)
    except ValueError:
        return text
    return text.replace("\t", " ")  # JSON is YAML, except that it may be indented with tabs
