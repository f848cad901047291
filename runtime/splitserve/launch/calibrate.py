"""`splitserve calibrate`: from a model and a text to the channel file of double sparsity."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from splitserve.errors import OptionError, StartupError
from splitserve.launch.command import FlagParser, run_command
from splitserve.logs import configure_logging
from splitserve.options import ServeOptions, from_mapping
from splitserve.options.compatibility import Feature
from splitserve.options.values import flag_of

COMMAND = "splitserve calibrate"
SHARED_OPTIONS = ("tokenizer_path", "revision", "download_dir", "dtype", "quantization", "device")
MIN_TOKENS = 16
MAX_CHARS_PER_TOKEN = 16  # so that a whole corpus is not read for its first pages


def main(argv: Sequence[str]) -> int:
    return run_command(COMMAND, lambda: _calibrate(_build_parser().parse_args(argv)))


def _build_parser() -> FlagParser:
    parser = FlagParser(COMMAND, description="Write the channel file for --enable-double-sparsity.", allow_abbrev=False)
    parser.add_argument("--model-path", "--model", required=True, help="As for `serve`.")
    parser.add_argument("--text-file", type=Path, required=True, help="UTF-8 text, like what the model will serve.")
    parser.add_argument("--output", type=Path, required=True, help="The JSON file to write.")
    parser.add_argument("--max-tokens", type=int, default=32768, help="Taken from the text's start. Default: 32768.")
    parser.add_argument("--piece-tokens", type=int, default=4096, help="The length of one prompt. Default: 4096.")
    for name in SHARED_OPTIONS:
        parser.add_argument(flag_of(name), help="As for `serve`.")
    return parser


def _calibrate(flags: argparse.Namespace) -> None:
    if min(flags.max_tokens, flags.piece_tokens) < MIN_TOKENS:
        raise OptionError(f"--max-tokens and --piece-tokens must be at least {MIN_TOKENS}")
    if flags.output.is_dir() or not os.access(flags.output.parent, os.W_OK):
        raise OptionError(f"--output: {flags.output} is not a file in a folder that can be written")
    given = {name: value for name in ("model_path", *SHARED_OPTIONS) if (value := getattr(flags, name)) is not None}
    sizes = dict.fromkeys(("max_total_tokens", "chunked_prefill_size"), flags.piece_tokens)
    plain = {"max_running_requests": 1, "disable_cuda_graph": True, "disable_hybrid_swa_memory": True}
    options = from_mapping(ServeOptions, given | sizes | plain)
    configure_logging(options.log)
    try:
        with flags.text_file.open(encoding="utf-8-sig") as file:
            text = file.read(flags.max_tokens * MAX_CHARS_PER_TOKEN)
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"cannot read {flags.text_file} as UTF-8 text: {error}") from None
    content, num_tokens = _measure(options, text, flags.max_tokens, flags.piece_tokens)
    try:
        flags.output.write_text(content)
    except OSError as error:
        raise StartupError(f"cannot write {flags.output}: {error}") from None
    print(f"Wrote {flags.output}, from {num_tokens:,} tokens")


def _measure(options: ServeOptions, text: str, max_tokens: int, piece_tokens: int) -> tuple[str, int]:
    # Imported only now, so that --help and a wrong flag need not wait for torch.
    from splitserve.frontend.tokenizer import Tokenizer
    from splitserve.loading.channels import format_channel_file
    from splitserve.loading.checkpoint import Checkpoint
    from splitserve.runner.calibration import rank_channels
    from splitserve.runner.model_runner import ModelRunner
    from splitserve.runner.startup import start_runner

    checkpoint = Checkpoint.fetch(options.model, {Feature.SPARSITY})
    tokenizer = Tokenizer.from_files({name: path.read_bytes() for name, path in checkpoint.tokenizer_files.items()})
    token_ids = tokenizer.backend.encode(text, add_special_tokens=False).ids[:max_tokens]
    if len(token_ids) < MIN_TOKENS:
        raise StartupError(f"--text-file has {len(token_ids)} tokens, and needs at least {MIN_TOKENS}")
    # Each piece begins as a real prompt does, since heads lean on the first token.
    opening = [each for each in tokenizer.backend.encode("a").ids[:1] if each == tokenizer.bos_token_id]
    size = min(piece_tokens, checkpoint.config.context_length) - len(opening)
    prompts = [opening + token_ids[start : start + size] for start in range(0, len(token_ids), size)]
    runner = start_runner(options.model, options.runner, options.scheduler).runner
    assert isinstance(runner, ModelRunner)
    return format_channel_file(rank_channels(runner, prompts)), len(token_ids)
