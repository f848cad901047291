"""What the flags turn off, and the tokenizers that grammars read."""

import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import tokenizers

from engine_client import fake_engine, real_engine
from splitserve.errors import StartupError
from splitserve.guidance.preparer import check_backend
from splitserve.guidance.vocabulary import read_vocabulary
from splitserve.options.groups import GuidanceOptions
from splitserve.protocol.requests import Grammar, NamedProcessor, Shaping

REGEX = Shaping(grammar=Grammar(kind="regex", source="a"))
PROCESSOR = Shaping(processor=NamedProcessor(name="disallowed_tokens"))


@pytest.mark.parametrize(
    ("options", "shaping", "flag"),
    [
        ({"grammar_backend": "none"}, REGEX, "--grammar-backend none"),
        ({"skip_tokenizer_init": True}, REGEX, "--skip-tokenizer-init"),
        ({}, PROCESSOR, "--enable-custom-logit-processor"),
    ],
)
def test_a_refusal_names_the_flag(options, shaping, flag):
    with fake_engine(**options) as engine:
        finish = engine.client.generate([3, 4], 5, shaping=shaping).finish
        assert (finish.status_code, flag in finish.message) == (400, True)
        engine.client.wait_until_clean()


def test_an_engine_without_a_tokenizer_serves_all_but_grammars_and_starts_no_compiler(tiny_model, tmp_path):
    shutil.copy(Path(tiny_model, "config.json"), tmp_path)
    with real_engine(tmp_path, load_format="dummy", enable_custom_logit_processor=True) as engine:
        (first_id,) = engine.client.generate([3, 4], 1).token_ids
        banning = Shaping(processor=NamedProcessor(name="disallowed_tokens", params={"token_ids": [first_id]}))
        (other_id,) = engine.client.generate([3, 4], 1, shaping=banning).token_ids
        assert other_id != first_id
        finish = engine.client.generate([3, 4], 5, shaping=REGEX).finish
        assert (finish.status_code, "needs a tokenizer" in finish.message) == (400, True)
        assert not psutil.Process(engine.process.pid).children()


def test_settings_that_cannot_be_honoured_are_not_passed_over(caplog):
    check_backend(GuidanceOptions(grammar_backend="outlines"))
    assert "grammars use llguidance" in caplog.text
    with pytest.raises(StartupError, match="whitespace-pattern"):
        check_backend(GuidanceOptions(constrained_json_whitespace_pattern="[ "))


def test_an_engine_starts_without_either_backend():
    program = "import sys, splitserve.guidance.preparer; sys.exit(bool({'llguidance', 'xgrammar'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_a_sentencepiece_vocabulary_spells_spaces_and_bytes(tmp_path):
    pieces = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁a", "é"]
    model = tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True)
    tokenizer, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(["<unk>", "</s>", "[TOOL_CALLS]"])
    tokenizer.add_tokens(["<｜tool▁sep｜>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"added_tokens_decoder": {"262": {"content": "<late>"}}}')
    vocabulary = read_vocabulary({path.name: str(path) for path in tmp_path.iterdir()}, 264, [1])
    assert vocabulary.spellings[1:257] == [b"", *(bytes([byte]) for byte in range(255))]
    assert [each.decode() for each in vocabulary.spellings[258:]] == [
        " a",
        "é",
        "[TOOL_CALLS]",
        "<｜tool▁sep｜>",
        "<late>",
        "",
    ]
    assert vocabulary.special_ids == [0, 1, 260]


@pytest.mark.hub
@pytest.mark.parametrize("missing", ["", "tokenizer.json"])
def test_a_real_vocabulary_spells_what_its_tokenizer_decodes(real_model, tmp_path, missing):
    files = {"config.json": shutil.copy(Path(real_model, "config.json"), tmp_path)}  # as with --tokenizer-path
    for name in {"tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"} - {missing}:
        files[name] = f"{real_model}/{name}"
    spellings = read_vocabulary(files, 49152, [2]).spellings
    tokenizer = tokenizers.Tokenizer.from_file(f"{real_model}/tokenizer.json")
    token_ids = [token_id for token_id, spelling in enumerate(spellings) if spelling]
    assert len(token_ids) >= 49150
    expected = tokenizer.decode_batch([[token_id] for token_id in token_ids], skip_special_tokens=False)
    assert [spellings[token_id].decode(errors="replace") for token_id in token_ids] == expected
