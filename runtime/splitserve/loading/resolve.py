"""Writes the commit that a hub branch or tag names now. The operator runs this once for each rollout.

Usage: python -m splitserve.loading.resolve REPOSITORY REVISION OUTPUT_FILE [--download-dir FOLDER]
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from splitserve.errors import StartupError
from splitserve.loading.hub import HubRepository, split_file_name
from splitserve.loading.snapshot import Snapshot


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m splitserve.loading.resolve", description="Pin a revision to a commit.")
    parser.add_argument("repository")
    parser.add_argument("revision", help="A branch, a tag or a commit.")
    parser.add_argument("output_file", type=Path, help="Gets the commit, and is left alone on failure.")
    parser.add_argument("--download-dir", help="As for `splitserve serve`.")
    arguments = parser.parse_args(argv)
    repository, _ = split_file_name(arguments.repository)
    try:
        snapshot = Snapshot.find(HubRepository(repository, arguments.revision, arguments.download_dir))
        snapshot.remember()
        arguments.output_file.write_text(snapshot.version)
    except (StartupError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
