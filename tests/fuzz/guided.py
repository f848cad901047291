"""Runs one target of parser_targets.py under atheris, a coverage-guided fuzzer. docs/contributing.md has the command.

Usage: guided.py TARGET FOLDER [LIBFUZZER_FLAG...]. FOLDER keeps the corpus and each input that fails.
"""

import sys
from pathlib import Path

import atheris

sys.path.append(str(Path(__file__).parents[1] / "support"))
with atheris.instrument_imports(include=["splitserve", "parser_targets"]):
    from parser_targets import TARGETS


def main(name, folder, *flags):
    target, corpus, words = TARGETS[name], Path(folder, name), Path(folder, f"{name}.words")
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(target.seeds):
        (corpus / f"seed-{index}").write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word[:64]) for word in target.words)  # libFuzzer takes no longer
    words.write_text("".join(f'"{word}"\n' for word in escaped))
    defaults = [f"-dict={words}", f"-artifact_prefix={corpus}-", "-timeout=10", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], *defaults, *flags, str(corpus)], target.check)
    atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nThe targets are {', '.join(TARGETS)}.")
    main(*sys.argv[1:])
