"""The target model under transformers: the features that a head reads, and the predictions that it should match."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from splitserve.errors import StartupError
from splitserve.loading.source import ModelSource
from splitserve.quiet import quiet_import
from splitserve.training.samples import Sample, Samples

MIN_LAYERS = 7  # with fewer, the three layers that EAGLE-3 reads are not distinct
NUM_CHOICES = 32


class Lesson(NamedTuple):
    """A sample of N tokens, of which the last L are learned."""

    token_ids: Tensor  # [N]
    features: Tensor  # [N - 1, 3 * width]
    choices: Tensor  # [L, NUM_CHOICES]: what may follow each learned token, the likeliest first, as hot indices
    probabilities: Tensor  # [L, NUM_CHOICES]


def hot_vocabulary(samples: Samples, vocab_size: int, size: int) -> Tensor:
    """The most frequent ids, in ascending order. Low ids break ties, as tokenizers number common tokens first."""
    counts = torch.zeros(vocab_size, dtype=torch.long)
    for sample in samples:
        learned = torch.tensor(sample.token_ids[sample.num_prompt_tokens :])
        counts.index_add_(0, learned, torch.ones_like(learned))
    return counts.argsort(descending=True, stable=True)[:size].sort().values


class Teacher:
    def __init__(self, source: ModelSource, hot_ids: Tensor, device: torch.device) -> None:
        source.weight_files()
        with quiet_import():
            from transformers import AutoModelForCausalLM
            from transformers.utils.logging import disable_progress_bar

            disable_progress_bar()
            try:
                # Most CPUs multiply float32 much faster than bfloat16.
                dtype = torch.float32 if device.type == "cpu" else "auto"
                model: nn.Module = AutoModelForCausalLM.from_pretrained(
                    source.folder,
                    dtype=dtype,
                    local_files_only=True,
                    trust_remote_code=False,
                    use_safetensors=True,
                    attn_implementation=None,  # not config.json's, which may name a kernel on the hub
                )
            except Exception as error:  # transformers raises every kind
                cause = " ".join(str(error).split())[:300]
                raise StartupError(f"transformers cannot load {source.name}: {cause}") from None
        self._model = model.to(device).eval().requires_grad_(False)
        self._device = device
        self.hot_ids = hot_ids.to(device)
        self.embed: nn.Module = model.get_input_embeddings()  # type: ignore[operator]
        # Cutting the model's own head down keeps whatever its family does to the logits afterwards.
        head: nn.Linear = model.get_output_embeddings()  # type: ignore[operator]
        for name, parameter in list(head.named_parameters()):
            setattr(head, name, nn.Parameter(parameter[self.hot_ids], requires_grad=False))
        self.hot_rows: Tensor = head.weight

    @torch.no_grad()
    def lesson(self, sample: Sample) -> Lesson:
        token_ids = torch.tensor(sample.token_ids, device=self._device)
        output = self._model(
            token_ids[None], output_hidden_states=True, use_cache=False, logits_to_keep=sample.num_learned_tokens
        )
        num_layers = len(output.hidden_states) - 1
        entering = [output.hidden_states[layer][0, :-1] for layer in (2, num_layers // 2, num_layers - 3)]
        logits = output.logits[0, -sample.num_learned_tokens :].float()
        best = logits.topk(min(NUM_CHOICES, logits.shape[1]))
        return Lesson(token_ids, torch.cat(entering, 1).bfloat16(), best.indices, best.values.softmax(1))


class Lessons:
    """Each is computed when it is first needed, and kept in `folder` while there is room."""

    def __init__(self, teacher: Teacher, samples: Samples, folder: Path, room_bytes: int) -> None:
        self.samples = samples
        self._teacher = teacher
        self._folder = folder
        self._room_bytes = room_bytes

    def __getitem__(self, index: int) -> Lesson:
        path = self._folder / f"{index}.safetensors"
        if path.exists():
            return Lesson(**load_file(path, str(self._teacher.hot_ids.device)))
        lesson = self._teacher.lesson(self.samples[index])
        if (num_bytes := sum(tensor.nbytes for tensor in lesson)) <= self._room_bytes:
            self._room_bytes -= num_bytes
            save_file(lesson._asdict(), path)
        return lesson
