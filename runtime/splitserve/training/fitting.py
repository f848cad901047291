"""The training loop."""

import logging
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from splitserve.errors import StartupError
from splitserve.progress import stage
from splitserve.training.head import Head
from splitserve.training.start import new_head
from splitserve.training.teacher import Lesson, Lessons, Teacher
from splitserve.training.unrolling import Step, unroll

logger = logging.getLogger(__name__)

HELD_OUT_SHARE, MAX_HELD_OUT = 0.03, 64
WARM_UP_SHARE = 0.03
LEARNING_RATE_TIMES_WIDTH = 0.6


@dataclass(frozen=True)
class Schedule:
    epochs: int
    num_steps: int
    batch_tokens: int
    learning_rate: float | None
    seed: int


def fit(teacher: Teacher, lessons: Lessons, schedule: Schedule) -> Head:
    torch.manual_seed(schedule.seed)
    shuffler = random.Random(schedule.seed)
    order = shuffler.sample(range(len(lessons.samples)), len(lessons.samples))
    num_held_out = min(int(HELD_OUT_SHARE * len(order)), MAX_HELD_OUT)
    held_out, order = order[:num_held_out], order[num_held_out:]
    num_tokens = lessons.samples.num_learned_tokens - sum(lessons.samples[i].num_learned_tokens for i in held_out)
    logger.info(
        "Training on %s tokens in %s samples; %d are held out", f"{num_tokens:,}", f"{len(order):,}", num_held_out
    )
    with stage("Preparing the head"):
        head = new_head(teacher, (lessons[index] for index in order))
    peak_rate = schedule.learning_rate or LEARNING_RATE_TIMES_WIDTH / head.shape.width
    optimizer = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.98), weight_decay=0.1, fused=True)
    device = teacher.hot_ids.device
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)

    def draft(batch: list[Lesson]) -> list[Step]:
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16):
            return list(unroll(head, teacher.embed, batch, schedule.num_steps))

    total, done = schedule.epochs * num_tokens, 0
    with stage("Training", total) as progress:
        for epoch in range(1, schedule.epochs + 1):
            seen = _Tally(schedule.num_steps)
            for batch in _batches((lessons[index] for index in order), schedule.batch_tokens):
                steps = draft(batch)
                size = len(steps[0].logits)
                share = (done + size / 2) / total
                optimizer.param_groups[0]["lr"] = peak_rate * min(share / WARM_UP_SHARE, 1) * (1 - share)
                (torch.stack([step.loss for step in steps]).sum() / size).backward()
                if not math.isfinite(torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)):
                    raise StartupError(f"training diverged; try a --learning-rate below {peak_rate:.2g}")
                optimizer.step()
                optimizer.zero_grad()
                seen.add(steps)
                done += size
                progress.advance(size)
            unseen = _Tally(schedule.num_steps)
            with torch.no_grad():
                for index in held_out:
                    unseen.add(draft([lessons[index]]))
            logger.info("Epoch %d: %s%s", epoch, seen, f"; held out: {unseen}" if held_out else "")
            shuffler.shuffle(order)
    return head


class _Tally:
    def __init__(self, num_steps: int) -> None:
        self._num_chains = 0
        self._first_loss = 0.0
        self._num_right = [0] * num_steps

    def add(self, steps: list[Step]) -> None:
        self._num_chains += len(steps[0].logits)
        self._first_loss += steps[0].loss.item()
        for index, step in enumerate(steps):
            self._num_right[index] += int(step.is_right.sum())

    def __str__(self) -> str:
        shares = " ".join(f"{count / self._num_chains:.0%}" for count in self._num_right)
        return f"loss {self._first_loss / self._num_chains:.2f}, right {shares}"


def _batches(lessons: Iterable[Lesson], num_tokens: int) -> Iterator[list[Lesson]]:
    """Prompts count too, since they take memory."""
    batch: list[Lesson] = []
    for lesson in lessons:
        batch.append(lesson)
        if sum(len(each.token_ids) for each in batch) >= num_tokens:
            yield batch
            batch = []
    if batch:
        yield batch
