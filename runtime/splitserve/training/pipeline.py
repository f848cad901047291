"""From the user's files to a head on disk. All that can be refused is checked before the slow work."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError

from splitserve.errors import OptionError, StartupError
from splitserve.frontend.tokenizer import Tokenizer
from splitserve.launch.offline import Engine
from splitserve.loading.config import ModelConfig, read_config
from splitserve.loading.source import ModelSource
from splitserve.options import ModelOptions, RunnerOptions
from splitserve.progress import stage
from splitserve.runner.device import select_device
from splitserve.training.answers import answered
from splitserve.training.corpus import read_chats, read_text
from splitserve.training.fitting import Schedule, fit
from splitserve.training.options import TrainOptions
from splitserve.training.output import claim_folder, write_head
from splitserve.training.samples import Sample, Samples
from splitserve.training.teacher import MIN_LAYERS, Lessons, Teacher, hot_vocabulary


def train(options: TrainOptions) -> None:
    target, settings, folder = options.target, options.head, Path(options.head.output)
    device = select_device(RunnerOptions(device=target.device))
    source = ModelSource.open(target.model_path, target.revision, target.download_dir)
    config = _target_config(source)
    schedule = Schedule(
        settings.epochs, settings.num_steps, settings.batch_tokens, settings.learning_rate, settings.seed
    )
    try:
        claim_folder(folder)
        with (
            tempfile.TemporaryDirectory(prefix=".training-", dir=folder) as name,
            tempfile.TemporaryFile(dir=name) as file,
        ):
            scratch, samples = Path(name), Samples(file)
            for sample in _gather(options, source, min(options.data.max_length, config.context_length), scratch):
                samples.append(sample)
            if not len(samples):
                files = " or ".join(path for path in (options.data.chats, options.data.text) if path is not None)
                raise OptionError(f"there is nothing to learn in {files}")
            vocab_size = config.transformers.get_text_config().vocab_size
            with stage("Loading the model"):
                teacher = Teacher(source, hot_vocabulary(samples, vocab_size, settings.draft_vocab_size), device)
            room_bytes = min(int(settings.cache_gb * 2**30), shutil.disk_usage(scratch).free // 2)
            head = fit(teacher, Lessons(teacher, samples, scratch, room_bytes), schedule)
            write_head(head, teacher.hot_ids, config, folder, scratch)
    except (OSError, SafetensorError) as error:
        raise StartupError(f"--output: cannot write in {folder}: {getattr(error, 'strerror', error)}") from None
    except torch.OutOfMemoryError:
        advice = "it must hold the whole model; beyond that, lower --max-length or --batch-tokens"
        raise StartupError(f"{device} ran out of memory: {advice}") from None


def _target_config(source: ModelSource) -> ModelConfig:
    config = read_config(source, ModelOptions(model_path=source.name))
    if config.pooling is not None or config.transformers.is_encoder_decoder:
        raise StartupError(f"{source.name} is not a decoder that generates text, so it cannot have a draft head")
    if (num_layers := config.transformers.get_text_config().num_hidden_layers) < MIN_LAYERS:
        raise StartupError(f"{source.name} has {num_layers} layers, and an EAGLE-3 head needs at least {MIN_LAYERS}")
    return config


def _gather(options: TrainOptions, source: ModelSource, max_length: int, scratch: Path) -> Iterator[Sample]:
    target, data = options.target, options.data
    try:
        tokenizer = Tokenizer.from_files({name: path.read_bytes() for name, path in source.tokenizer_files().items()})
    except StartupError as error:
        raise StartupError(f"{source.name}: {str(error).rpartition(';')[0]}") from None  # its advice is for `serve`
    if data.chats is not None and not tokenizer.chat_template:
        raise OptionError(f"--chats: {source.name} has no chat template; train it with --text")
    with tempfile.TemporaryFile(dir=scratch) as file:
        prompts = Samples(file)
        with stage("Reading") as progress:
            for path, read in ((data.chats, read_chats), (data.text, read_text)):
                for sample in () if path is None else read(Path(path), tokenizer, max_length):
                    progress.advance()
                    if sample.num_learned_tokens:
                        yield sample
                    else:
                        prompts.append(sample)
        if len(prompts):
            with Engine(**vars(target), skip_tokenizer_init=True) as engine:
                yield from answered(engine, prompts, data.max_new_tokens, max_length)
