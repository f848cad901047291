"""Text to tokens, with the files that an engine sent. transformers takes seconds to import, so that comes late."""

import inspect
import itertools
import json
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from splitserve.errors import StartupError
from splitserve.frontend.errors import BadRequestError
from splitserve.frontend.fields import check_text
from splitserve.frontend.token_bytes import TokenBytes

_TYPICAL_MAX_CHARS_PER_TOKEN = 8


def import_auto_tokenizer() -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer


class TemplateError(Exception):
    pass


class Tokenizer:
    """Several threads may use it at once: it changes no setting after it is made."""

    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        self.backend: tokenizers.Tokenizer = pretrained.backend_tokenizer
        if self.backend.get_vocab_size() <= len(pretrained.all_special_tokens):
            # For some families transformers makes up an empty tokenizer when it finds no files.
            raise ValueError("its files hold no vocabulary")
        self.backend.no_truncation()
        self.backend.no_padding()
        self.bos_token_id: int | None = pretrained.bos_token_id
        self.chat_template = str(pretrained.chat_template or "")  # all of them, if the model has several
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.token_bytes = TokenBytes(self.backend).of
        # These would reach transformers as arguments, and one of them replaces the template itself.
        self._reserved_variables = {"messages", *inspect.signature(type(pretrained).apply_chat_template).parameters}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "Tokenizer":
        try:
            with tempfile.TemporaryDirectory(prefix="splitserve-tokenizer-") as folder:
                for name, content in files.items():
                    (Path(folder) / Path(name).name).write_bytes(content)
                # The processor's, in older checkpoints. The tokenizer's own may know nothing of images.
                if "chat_template.json" in files and "chat_template.jinja" not in files:
                    template = json.loads(files["chat_template.json"])["chat_template"]
                    (Path(folder) / "chat_template.jinja").write_bytes(template.encode())
                auto = import_auto_tokenizer()
                return cls(auto.from_pretrained(folder, local_files_only=True, trust_remote_code=False))
        except Exception as error:  # transformers and tokenizers raise every kind for a damaged file
            raise StartupError(
                f"cannot load the tokenizer ({_one_line(error)}); give --tokenizer-path or --skip-tokenizer-init"
            ) from None

    def check_chat_template(self) -> None:
        """Raise unless the template compiles. Whether it likes a conversation is each request's own affair."""
        try:
            self._pretrained.apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"--chat-template: line {error.lineno}: {_one_line(error)}") from None
        except Exception:
            return

    def encode(self, text: str, field: str, max_tokens: int, *, add_special_tokens: bool = True) -> list[int]:
        check_text(field, text)
        self._refuse_far_too_long(text, field, max_tokens)
        return self._encode(text, add_special_tokens=add_special_tokens) if text else []

    def encode_framed(
        self, texts: Sequence[str], field: str, max_tokens: int, *, truncates: bool
    ) -> tuple[list[int], int]:
        """A text or a pair, with its special tokens, and how many of the ids are of the second segment.

        Truncation spares the special tokens, and takes from the end of the longer text first.
        """
        for text in texts:
            check_text(field, text)
            if not truncates:
                self._refuse_far_too_long(text, field, max_tokens)
        texts = [self._beginning(text, 2 * max_tokens) for text in texts] if truncates else texts
        encoding = self.backend.encode_batch([tuple(texts) if len(texts) == 2 else texts[0]])[0]
        ids, types, owners = encoding.ids, encoding.type_ids, encoding.sequence_ids
        if not truncates or len(ids) <= max_tokens:
            return ids, sum(map(bool, types))
        room = max(max_tokens - owners.count(None), 0)
        shorter, longer = sorted((0, 1), key=owners.count)
        allowances = {None: len(ids), shorter: min(owners.count(shorter), room // 2)}
        allowances[longer] = room - allowances[shorter]
        seen = {owner: itertools.count() for owner in allowances}
        is_kept = [next(seen[owner]) < allowances[owner] for owner in owners]
        return list(itertools.compress(ids, is_kept)), sum(map(bool, itertools.compress(types, is_kept)))

    def decode(self, token_ids: list[int], *, skip_special_tokens: bool) -> str:
        text: str = self.backend.decode_batch([token_ids], skip_special_tokens=skip_special_tokens)[0]
        return text

    def token_label(self, token_id: int) -> str:
        """A token's text, or its bytes written out as OpenAI does if they are no text."""
        token = self.token_bytes(token_id)
        try:
            return token.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)

    def marker_id(self, marker: str) -> int | None:
        """None unless `marker` is one token."""
        token_id: int | None = self.backend.token_to_id(marker)
        return token_id

    def render(
        self, messages: list[dict[str, Any]], *, tools: Sequence[object], continues: bool, variables: Mapping[str, Any]
    ) -> str:
        """Raises `TemplateError` if the template dislikes them."""
        if reserved := self._reserved_variables & variables.keys():
            raise BadRequestError("chat_template_kwargs", f"{min(reserved)!r} is not a variable that may be set")
        if not self._pretrained.chat_template:
            raise TemplateError("the model has no chat template; start it with --chat-template")
        try:
            text: str = self._pretrained.apply_chat_template(  # in Jinja's immutable sandbox
                messages,
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=not continues,
                continue_final_message=continues,
                **variables,
            )
        except Exception as error:  # a template is a program, and fails on input that it dislikes in any way
            raise TemplateError(f"the chat template refused them: {_one_line(error)}") from None
        return text

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Only the batch calls let go of the GIL.
        ids: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def _refuse_far_too_long(self, text: str, field: str, max_tokens: int) -> None:
        if len(self._beginning(text, 2 * max_tokens)) < len(text):
            raise BadRequestError(field, f"{len(text)} characters are far more than the limit of {max_tokens} tokens")

    def _beginning(self, text: str, num_tokens: int) -> str:
        """A part with more tokens than that, or all. Tokenizing takes about a hundred times the text's memory."""
        num_chars = num_tokens * _TYPICAL_MAX_CHARS_PER_TOKEN
        while num_chars < len(text) and len(self._encode(text[:num_chars], add_special_tokens=False)) <= num_tokens:
            num_chars *= 2
        return text[:num_chars]


def _one_line(error: Exception) -> str:
    return textwrap.shorten(str(error)[:1000], 200, placeholder="...") or type(error).__name__
