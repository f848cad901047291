"""Keeps requests from revisions that are on trial, apart from a canary's share, and keeps the score of both sides."""

import random
import time

from splitserve.protocol.report import Score
from splitserve.protocol.service import Trial
from splitserve.routing.generation import Generation
from splitserve.routing.link import EngineLink

# A short prompt's time is nearly all overhead, so it counts as this long.
MIN_SCORED_PROMPT_TOKENS = 256


class Trials:
    def __init__(self) -> None:
        self.current = Trial()
        self.canary, self.others = Score(), Score()

    def follow(self, trial: Trial) -> None:
        if trial.round != self.current.round:
            self.canary, self.others = Score(), Score()
        self.current = trial

    def is_canary(self, link: EngineLink | None) -> bool:
        return link is not None and link.revision in self.current.canary

    def draw(self) -> bool:
        """Whether a new request goes to the canary."""
        return 100 * random.random() < self.current.percent

    def narrow(self, links: list[EngineLink], *, wants_canary: bool) -> list[EngineLink]:
        """An engine on trial is still better than none, so the result is empty only if `links` is."""
        on_trial = self.current.untested + self.current.canary
        if not on_trial:
            return links
        trusted = [link for link in links if link.revision not in on_trial]
        canaries = list(filter(self.is_canary, links))
        if not (wants_canary and canaries):
            return trusted or canaries or links
        roles = {link.info.role for link in canaries}
        models = {link.info.model.model_fingerprint for link in canaries}
        partners = (link for link in trusted if link.info.role not in roles)
        return canaries + [link for link in partners if link.info.model.model_fingerprint in models]

    def on_first_route(self, generation: Generation) -> None:
        """The draw decides the side, and not the route alone: else a prefill canary would have no short prompts."""
        assert generation.route is not None
        links = generation.route.answerer, generation.route.prefiller
        generation.is_canary = generation.affinity.wants_canary or any(map(self.is_canary, links))
        generation.placed_at = time.monotonic()
        self._score(generation.is_canary).num_requests += 1

    def on_invalid_request(self, *, wants_canary: bool) -> None:
        """It may be invalid only for one side's limits or template."""
        score = self._score(wants_canary)
        score.num_requests += 1
        score.num_unanswered += 1

    def on_hidden_failure(self, *links: EngineLink) -> None:
        self._score(any(map(self.is_canary, links))).num_resumed += 1

    def on_end(self, generation: Generation) -> None:
        if generation.finish is None or generation.placed_at is None:
            return
        score, num_tokens = self._score(generation.is_canary), len(generation.output_ids)
        if generation.finish.reason == "error" and (generation.finish.status_code or 500) >= 500:
            score.num_errors += 1
        elif generation.finish.reason == "error" or (generation.finish.reason == "abort" and not num_tokens):
            score.num_unanswered += 1
        elif generation.first_token_at is not None and not generation.last_attempt:
            # A canary starts with an empty cache and sees few of a chat's turns, which is no fault of its revision.
            num_computed = len(generation.request.prompt_ids) - generation.cached_tokens.device
            wait_s = generation.first_token_at - generation.placed_at
            score.first_token.add(wait_s / max(num_computed, MIN_SCORED_PROMPT_TOKENS))
            if num_tokens > 1 and generation.finish.reason != "abort":
                score.next_token.add((time.monotonic() - generation.first_token_at) / (num_tokens - 1))

    def _score(self, is_canary: bool) -> Score:
        return self.canary if is_canary else self.others
