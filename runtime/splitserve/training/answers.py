"""Lets the model answer prompts, since a head must learn the model's own way of writing."""

import asyncio
from collections.abc import Iterator

from splitserve.errors import StartupError
from splitserve.launch.offline import Engine
from splitserve.progress import stage
from splitserve.training.samples import Sample, Samples

PROMPTS_AT_ONCE = 512


def answered(engine: Engine, prompts: Samples, max_new_tokens: int, max_length: int) -> Iterator[Sample]:
    """Greedy, and in the order of the prompts."""
    with stage("Answering", len(prompts)) as progress:

        async def answer(prompt: list[int]) -> Sample:
            sampling = {"temperature": 0, "max_new_tokens": min(max_new_tokens, max_length - len(prompt))}
            reply = await engine.async_generate(input_ids=prompt, sampling_params=sampling)
            progress.advance()
            return Sample(prompt + reply["output_ids"], len(prompt))

        async def answer_all(indices: range) -> list[Sample]:
            return await asyncio.gather(*(answer(prompts[index].token_ids) for index in indices))

        for start in range(0, len(prompts), PROMPTS_AT_ONCE):
            try:
                samples = asyncio.run(answer_all(range(len(prompts))[start : start + PROMPTS_AT_ONCE]))
            except (ValueError, RuntimeError) as error:
                raise StartupError(f"the model did not answer a chat: {error}") from None
            yield from samples
