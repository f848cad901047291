"""Logprobs, hidden states, embeddings, penalties and guides in one crowded batch, against transformers."""

import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from logit_rig import LogitRig
from splitserve.protocol.requests import Grammar, Inspection, Shaping
from splitserve.scheduler.guides import Guide
from tiny_models import VOCAB_SIZE, distinct_ids, reference_greedy, reference_model

NUM_TOKENS = 60


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def rig(request, tiny_model):
    return LogitRig(tiny_model, device=request.param, chunked_prefill_size=300, max_total_tokens=704, page_size=4)


def reference(model_path, token_ids):
    """The logits and the hidden state after each token."""
    with torch.inference_mode():
        outputs = reference_model(model_path)(torch.tensor([token_ids]), output_hidden_states=True)
    return outputs.logits[0], outputs.hidden_states[-1][0]


def assert_close(actual, expected):
    torch.testing.assert_close(torch.from_numpy(actual.copy()), expected, atol=1e-3, rtol=0)


def assert_records_match(model_path, prompt, inspection, answer):
    first_position, token_ids = inspection.prompt_position or len(prompt), prompt + answer.token_ids
    logits, hidden = (values[first_position - 1 : -1] for values in reference(model_path, token_ids))
    logprobs, records = logits.log_softmax(1), answer.records
    assert_close(records["logprob"], logprobs.gather(1, torch.tensor(token_ids[first_position:])[:, None])[:, 0])
    assert_close(records["top_logprobs"], logprobs.topk(inspection.num_top).values)
    assert_close(records["top_logprobs"], logprobs.gather(1, torch.tensor(records["top_ids"].tolist()).long()))
    assert_close(records["chosen_logprobs"], logprobs[:, inspection.chosen_ids])
    assert_close(records["hidden_state"], hidden if inspection.hidden_states else hidden[:, :0])


def guided_by(rig, **parts):
    source = str(len(rig.guides.outcomes))
    rig.guides.outcomes[source] = Guide(**parts)
    return {"shaping": Shaping(grammar=Grammar(kind="regex", source=source))}


class AlternatingParity:
    """A grammar in which odd and even ids take turns, after an even one."""

    def __init__(self):
        self.last_id = 1

    def accept(self, token_ids):
        for token_id in token_ids:
            assert token_id % 2 != self.last_id % 2
            self.last_id = token_id

    def fill_mask(self, mask):
        mask &= np.int32(0x55555555) if self.last_id % 2 else ~np.int32(0x55555555)


def test_records_match_under_chunking_prefix_hits_and_preemption(rig, tiny_model):
    long_prompt = distinct_ids(601)
    inspections = [Inspection(num_top=2, prompt_position=1), Inspection(prompt_position=398, hidden_states=True)]
    for inspection in inspections:
        (answer,) = rig.generate([long_prompt], 2, [{"inspection": inspection}])
        assert_records_match(tiny_model, long_prompt, inspection, answer)
    assert answer.num_cached_tokens == 396

    inspections += [Inspection(), Inspection(num_top=7, chosen_ids=[5, 0, 5, 511], hidden_states=True)] * 3
    inspections[1] = Inspection(chosen_ids=[9], prompt_position=11)
    prompts = [distinct_ids(12 + index, start=50 + index) for index in range(len(inspections))]
    fields = [{"inspection": each, "shaping": Shaping(presence_penalty=1.0)} for each in inspections]
    answers = rig.generate(prompts, 200, fields, temperature=0.8)
    assert any(answer.num_preemptions for answer in answers)
    for arguments in zip(prompts, inspections, answers, strict=True):
        assert_records_match(tiny_model, *arguments)


def test_each_row_is_shaped_as_it_asks_and_its_neighbours_are_not(rig, tiny_model):
    shapings = [
        None,
        Shaping(repetition_penalty=1.7),
        Shaping(frequency_penalty=-0.4),
        Shaping(presence_penalty=0.9, logit_bias={7: 2.5, VOCAB_SIZE - 1: -3.0}),
        Shaping(repetition_penalty=0.6, frequency_penalty=0.3, presence_penalty=-1.1),
    ]
    prompts = [distinct_ids(length, start=length) for length in (9, 330, 1, 25, 40)]
    answers = rig.generate(prompts, NUM_TOKENS, [{"shaping": shaping} for shaping in shapings])
    for prompt, shaping, answer in zip(prompts, shapings, answers, strict=True):
        shaping = shaping or Shaping()
        raw_logits, _ = reference(tiny_model, prompt + answer.token_ids)
        for count in range(NUM_TOKENS):
            known_ids = torch.tensor([prompt + answer.token_ids[:count]])
            penalize = RepetitionPenaltyLogitsProcessor(shaping.repetition_penalty)
            expected = penalize(known_ids, raw_logits[None, len(prompt) + count - 1].clone())[0]
            for token_id, frequency in Counter(answer.token_ids[:count]).items():
                expected[token_id] -= frequency * shaping.frequency_penalty + shaping.presence_penalty
            for token_id, bias in shaping.logit_bias.items():
                expected[token_id] += bias
            assert_close(answer.logits[count].cpu().numpy(), expected)
        assert answer.token_ids == answer.logits.argmax(1).tolist()


def test_a_stop_token_comes_no_sooner_than_the_minimum(rig):
    fields = [
        {"shaping": Shaping(logit_bias={8: 100.0}, min_new_tokens=minimum), "stop_token_ids": [8]} for minimum in (0, 5)
    ]
    answers = rig.generate([[3, 4]] * 2, NUM_TOKENS, fields)
    assert [(len(answer.token_ids), answer.finish.matched_token_id) for answer in answers] == [(1, 8), (6, 8)]


def test_embeddings_stand_for_their_tokens_and_share_kv_only_with_their_like(rig, tiny_model):
    prompts = [distinct_ids(321, start=start) for start in (70, 71, 70)]
    table = reference_model(tiny_model).get_input_embeddings().weight.detach()
    answers = [
        rig.generate([[0] * len(prompt)], 6, [{"prompt_embeds": table[prompt].numpy().tobytes()}])[0]
        for prompt in prompts
    ]
    assert [answer.token_ids for answer in answers] == [reference_greedy(tiny_model, prompt, 6) for prompt in prompts]
    assert [answer.num_cached_tokens for answer in answers] == [0, 0, 320]


def test_guides_see_every_token_in_time_and_start_over_after_a_preemption(rig, tiny_model):
    def count_up(logits, output_ids):
        logits[sum(output_ids) % 100 + len(output_ids)] += 1000

    grammar = SimpleNamespace(start=AlternatingParity)
    fields = [{}] + [guided_by(rig, grammar=grammar), guided_by(rig, processor=count_up)] * 3
    prompts = [distinct_ids(10, start=90 + index) for index in range(len(fields))]
    plain, *answers = rig.generate(prompts, 200, fields)

    counted = []
    while len(counted) < 200:
        counted.append(sum(counted) % 100 + len(counted))
    assert all(any(answer.num_preemptions for answer in kind) for kind in (answers[::2], answers[1::2]))
    assert all([token_id % 2 for token_id in answer.token_ids] == [0, 1] * 100 for answer in answers[::2])
    assert all(answer.token_ids == counted for answer in answers[1::2])
    assert plain.token_ids == reference_greedy(tiny_model, prompts[0], 200)


def test_a_guide_that_fails_ends_its_own_request_alone(rig, tiny_model):
    def fail_at_the_fourth(logits, output_ids):
        logits /= 3 - len(output_ids) or {}["missing"]

    failed, neighbour = rig.generate([[5, 6], [7, 8]], 10, [guided_by(rig, processor=fail_at_the_fourth), {}])
    assert (len(failed.token_ids), failed.finish.status_code) == (3, 400)
    assert failed.finish.message == "custom_logit_processor: it failed with KeyError('missing')"
    assert neighbour.token_ids == reference_greedy(tiny_model, [7, 8], 10)


def test_a_finished_request_leaves_nothing_of_its_guide_behind(rig):
    grammar = type("Parity", (), {"start": AlternatingParity})()
    fields, alive = guided_by(rig, grammar=grammar), weakref.ref(grammar)
    rig.generate([[5, 6]], 3, [fields])
    rig.guides.outcomes.clear()
    del grammar
    assert alive() is None
