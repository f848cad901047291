"""A real scheduler and runner in this process, with two steps in flight, that keep a log of their rounds."""

import dataclasses
from collections import deque
from types import SimpleNamespace
from unittest import mock

from scheduler_rig import Answer, FakeGuides
from splitserve.options import ServeOptions, from_mapping
from splitserve.protocol.messages import Submit
from splitserve.protocol.requests import GenerationRequest, Sampling
from splitserve.protocol.status import DraftCounts
from splitserve.runner import startup
from splitserve.scheduler.scheduler import Scheduler

NO_TRANSFERS = SimpleNamespace(look_up=lambda request: None)


def drafting(path=None, shape=None, **settings):
    """The settings for rounds of one shape: (steps, branches, nodes)."""
    names = ("speculative_num_steps", "speculative_eagle_topk", "speculative_num_draft_tokens")
    source = {"speculative_draft_model_path": path} if path else {"speculative_algorithm": "NGRAM"}
    return source | dict(zip(names, shape or (), strict=False)) | {"disable_adaptive_speculation": True} | settings


class DraftingEngine:
    def __init__(self, model_path, kernels=None, logs_trees=False, **settings):
        usual = {"model_path": model_path, "max_running_requests": 8, "context_length": 256, "page_size": 4}
        options = from_mapping(ServeOptions, usual | {"disable_cuda_graph": logs_trees} | settings)
        self.trees = []  # per round of one entry: the position of its root, and the ids on the way to each draft
        select = startup.select_kernels

        def select_kernels(*arguments):
            chosen = kernels or select(*arguments)
            return dataclasses.replace(chosen, accept_drafts=self._logged(chosen)) if logs_trees else chosen

        with mock.patch.object(startup, "select_kernels", select_kernels):
            parts = options.model, options.runner, options.scheduler, options.adapters, options.speculation
            self.started = started = startup.start_runner(*parts)
        self.trees.clear()
        self.guides = FakeGuides()
        self.scheduler = Scheduler(started.runner.capacity, started.model, options.scheduler, NO_TRANSFERS, self.guides)
        adapters = started.adapters.initial.values() if started.adapters else ()
        self.scheduler.adapters.offered = {adapter.digest: adapter for adapter in adapters}

    @property
    def drafts(self):
        return self.scheduler.counters.drafts or DraftCounts()

    def answer(self, requests):
        answers = [Answer(Submit(rid=str(index), attempt=0, request=each)) for index, each in enumerate(requests)]
        for answer in answers:
            self.scheduler.add(b"", answer.submit)
        in_flight = deque()
        while not self.scheduler.is_idle:
            self.scheduler.on_guides(self.guides.poll())
            if plan := self.scheduler.plan_step():
                in_flight.append(self.started.runner.submit(plan))
            if not plan or len(in_flight) == 2:
                self.scheduler.commit(in_flight.popleft().result())
        self.scheduler.check_idle()
        for output in self.scheduler.take_outputs()[b""]:
            answers[int(output.rid)].hear(output)
        return answers

    def ids(self, requests):
        return [answer.token_ids for answer in self.answer(requests)]

    def _logged(self, kernels):
        def accept_drafts(batch, tree, samples, rows):
            paths = [()]
            for token_id, parent in zip(tree.token_ids[0, 1:].tolist(), tree.parents[0, 1:].tolist(), strict=True):
                paths.append((*paths[parent], token_id))
            self.trees.append((int(batch.positions[0]), set(paths[1:])))
            return kernels.accept_drafts(batch, tree, samples, rows)

        return accept_drafts


def request(prompt_ids, num_tokens, sampling=None, **fields):
    return GenerationRequest(
        prompt_ids=prompt_ids, sampling=sampling or Sampling(), max_new_tokens=num_tokens, **fields
    )
