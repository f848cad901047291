"""The flags of `splitserve train-draft`."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from typing import Annotated, ClassVar

from msgspec import Meta

from splitserve.errors import OptionError
from splitserve.options.groups import Count, Fraction
from splitserve.options.parsing import option
from splitserve.options.sglang import ForeignFlag


@dataclass(frozen=True)
class TargetOptions:
    model_path: str = option(MISSING, "A folder, a Hugging Face repository or s3://bucket/path.", aliases=("model",))
    revision: str | None = option(None, "The hub branch, tag or commit.")
    download_dir: str | None = option(None, "Where files from the hub or S3 are kept, instead of under ~/.cache.")
    device: str = option("auto", "`cuda` or `cpu`. `auto` takes a GPU if there is one.")


@dataclass(frozen=True)
class DataOptions:
    chats: str | None = option(None, 'A file of lines like {"messages": [...]}. The model answers the open ones.')
    text: str | None = option(None, "A file of plain text.")
    max_length: Annotated[int, Meta(ge=8)] = option(2048, "The most tokens in a sample. Longer chats are cut.")
    max_new_tokens: Count = option(512, "The most tokens in an answer that the model writes.")

    def __post_init__(self) -> None:
        if self.chats is None and self.text is None:
            raise OptionError("give the data to train on, with --chats or --text")


@dataclass(frozen=True)
class HeadOptions:
    output: str = option(MISSING, "The folder that gets the head.")
    draft_vocab_size: Annotated[int, Meta(ge=2)] = option(32000, "How many of the commonest tokens it can propose.")
    epochs: Count = option(4, "Passes over the data.")
    num_steps: Annotated[int, Meta(ge=1, le=16)] = option(4, "How many drafts in a row it practises.")
    batch_tokens: Count = option(256, "An update takes whole samples until it has this many tokens.")
    learning_rate: Fraction | None = option(None, "At its peak. Default: 0.6 divided by the model's width.")
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = option(0, "For the first weights and the order of the samples.")
    cache_gb: Annotated[float, Meta(ge=0, le=1e6)] = option(
        32.0, "GiB of disk under --output for the model's features. What does not fit is computed in each epoch."
    )


@dataclass(frozen=True)
class TrainOptions:
    target: TargetOptions
    data: DataOptions
    head: HeadOptions

    foreign_flags: ClassVar[Mapping[str, ForeignFlag]] = {}
