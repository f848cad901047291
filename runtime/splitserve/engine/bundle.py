"""Packs what a frontend needs of a model, so that a router needs no copy of it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from splitserve.errors import StartupError
from splitserve.options import FrontendOptions
from splitserve.protocol.messages import FrontendBundle

CHAT_TEMPLATE_FILE = "chat_template.jinja"


def read_chat_template(options: FrontendOptions) -> dict[str, bytes]:
    """The files that replace the model's own."""
    if options.chat_template is None:
        return {}
    if options.chat_template.endswith(".json"):
        raise StartupError("--chat-template: conversation templates in JSON are not supported; give a Jinja file")
    try:
        return {CHAT_TEMPLATE_FILE: Path(options.chat_template).read_text(encoding="utf-8").encode()}
    except OSError as error:
        advice = "" if "/" in options.chat_template else "; no templates are built in, so give a Jinja file"
        raise StartupError(f"--chat-template: cannot read {options.chat_template}: {error.strerror}{advice}") from None
    except UnicodeDecodeError:
        raise StartupError(f"--chat-template: {options.chat_template} is not UTF-8 text") from None


def pack_bundle(
    options: FrontendOptions, model_path: str, model_files: Mapping[str, Path], replacements: dict[str, bytes]
) -> FrontendBundle:
    return FrontendBundle(
        options=replace(options, served_model_name=options.served_model_name or model_path),
        files={name: path.read_bytes() for name, path in model_files.items()} | replacements,
    )
