"""The real scheduler and runner in this process, with every sampled position's logits kept for comparison."""

import dataclasses
from collections import deque
from types import SimpleNamespace

import numpy as np
import torch
import transformers

from scheduler_rig import FakeGuides
from splitserve.loading.checkpoint import Checkpoint
from splitserve.options import ServeOptions, from_mapping
from splitserve.protocol.messages import Submit
from splitserve.protocol.records import record_type
from splitserve.protocol.requests import GenerationRequest, Sampling
from splitserve.runner.adapters import AdapterReader
from splitserve.runner.builder import RunnerBuilder
from splitserve.runner.device import select_device, select_kernels
from splitserve.runner.residence import Residence
from splitserve.runner.sparsity import Sparsity
from splitserve.scheduler.scheduler import Scheduler

NO_TRANSFERS = SimpleNamespace(look_up=lambda request: None)


class LogitRig:
    def __init__(self, model_path, kernels=None, **settings):
        options = from_mapping(ServeOptions, {"model_path": model_path, "max_running_requests": 8} | settings)
        self.device = select_device(options.runner)
        checkpoint = Checkpoint.fetch(options.model, options.features)
        self.residence = Residence(options.runner, self.device)
        model, _ = self.residence.load(checkpoint)
        self.dtype, self.vocab_size = checkpoint.config.dtype, model.shape.vocab_size
        kernels = kernels or select_kernels(options.runner, self.device, model)
        if sparsity := Sparsity.of(options.runner, checkpoint):
            sparsity.add_to(model)
        self._spare_row = options.scheduler.max_running_requests
        self._logits_by_row = torch.zeros(self._spare_row + 1, self.vocab_size, device=self.device)
        self._sample = kernels.sample
        kernels = dataclasses.replace(kernels, sample=self._record_and_sample)
        reader = AdapterReader(model, options.adapters, None) if options.adapters.is_enabled else None
        sizes = checkpoint.config.context_length, options.runner, options.scheduler
        builder = RunnerBuilder(model, kernels, *sizes, reader and reader.allocate_slots(), residence=self.residence)
        self.runner = builder.complete(builder.build())
        self.guides = FakeGuides()
        self._model = SimpleNamespace(vocab_size=self.vocab_size, hidden_size=model.shape.width)
        self.scheduler = Scheduler(self.runner.capacity, self._model, options.scheduler, NO_TRANSFERS, self.guides)
        adapters = reader.initial if reader else {}
        self.digests = {source.lora_name: adapter.digest for source, adapter in adapters.items()}
        self.scheduler.adapters.offered = {adapter.digest: adapter for adapter in adapters.values()}

    def generate(self, prompts, num_tokens, fields=None, **sampling):
        """An answer per prompt, which `fields` may give more fields of a request. Its `logits` are the shaped ones."""
        fields = fields or [{}] * len(prompts)
        for index, (prompt, more) in enumerate(zip(prompts, fields, strict=True)):
            request = GenerationRequest(
                prompt_ids=prompt, sampling=Sampling(seed=index, **sampling), max_new_tokens=num_tokens, **more
            )
            self.scheduler.add(b"rig", Submit(rid=str(index), attempt=0, request=request))
        logits = self._run_until_idle()
        outputs = self.scheduler.take_outputs()[b"rig"]
        answers = []
        for index, prompt in enumerate(prompts):
            own = [output for output in outputs if output.rid == str(index)]
            assert own[-1].finish.reason == "length" or fields[index], own[-1]
            token_ids = [token_id for output in own for token_id in output.token_ids]
            answer = SimpleNamespace(
                token_ids=token_ids,
                logits=torch.stack([logits[index, len(prompt) + offset] for offset in range(len(token_ids))]),
                num_cached_tokens=next(output.cached_tokens for output in own if output.cached_tokens).device,
                num_preemptions=own[-1].finish.num_preemptions,
                finish=own[-1].finish,
            )
            if inspection := fields[index].get("inspection"):
                parts = [output.prompt_records.data if output.prompt_records else output.records for output in own]
                answer.records = np.frombuffer(b"".join(parts), record_type(inspection, self._model.hidden_size))
            answers.append(answer)
        return answers

    def _record_and_sample(self, logits, batch, rows):
        # On the device alone, so that CUDA graphs capture it.
        self._logits_by_row[torch.where(batch.lengths > 0, batch.entries.rows, self._spare_row)] = logits.float()
        return self._sample(logits, batch, rows)

    def _run_until_idle(self):
        logits, holders, in_flight = {}, {}, deque()
        while not self.scheduler.is_idle:
            self.scheduler.on_guides(self.guides.poll())
            if plan := self.scheduler.plan_step():
                in_flight.append(self.runner.submit(plan))
                holders |= {setup.row: setup.sampling.seed for setup in plan.setups}
                for row, length in zip(plan.rows, plan.max_lengths, strict=True):
                    logits[holders[row], length] = self._logits_by_row[row].clone()
            if not plan or len(in_flight) == 2:
                self.scheduler.commit(in_flight.popleft().result())
        self.scheduler.check_idle()
        return logits


def transformers_logits(model_path, prompts, answers, dtype=torch.float32, device="cpu"):
    """Per answer, the logits from which each of its tokens is drawn."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_path, dtype=dtype).to(device).eval()
    if getattr(model.config, "attn_logit_softcapping", None):  # which SDPA would ignore
        model.set_attn_implementation("eager")
    logits = []
    with torch.inference_mode():
        for prompt, answer in zip(prompts, answers, strict=True):
            token_ids = torch.tensor([prompt + answer.token_ids[:-1]], device=device)
            logits.append(model(token_ids, logits_to_keep=len(answer.token_ids)).logits[0].float())
    return logits


def worst_error(logits, expected):
    """The largest relative error of any position."""
    logits, expected = torch.cat(logits), torch.cat(expected)
    return float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).max())


def assert_as_exact_as_transformers(rig, model_path, prompts, answers):
    """Against float32, we may be no further off than transformers is in our type, with half as much again for luck."""
    exact = transformers_logits(model_path, prompts, answers, torch.float32, rig.device)
    theirs = worst_error(transformers_logits(model_path, prompts, answers, rig.dtype, rig.device), exact)
    ours = worst_error([answer.logits for answer in answers], exact)
    print(f"worst relative error of a position's logits: ours {ours:.2e}, transformers' {theirs:.2e}")
    assert ours < max(1.5 * theirs, 1e-4)
    assert all(answer.token_ids == answer.logits.argmax(1).tolist() for answer in answers)
