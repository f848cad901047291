"""Inputs here are seeded: on a near tie, two right implementations may round their way to different tokens."""

import numpy as np
import pytest
import torch
import transformers

from kernel_cases import DEVICE, Step, integers, randn
from splitserve.protocol.requests import Sampling
from splitserve_kernels import cutoff, cutoff_twin, mask, mask_twin, sampling, sampling_twin

SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.7, "top_k": 40},
    {"temperature": 1.3, "top_p": 0.6},
    {"temperature": 0.9, "min_p": 0.05},
    {"temperature": 1.5, "top_k": 200, "top_p": 0.8, "min_p": 0.01},
    {"temperature": 1.0, "top_k": 2**40},
    {"temperature": 1.0, "top_p": 1e-9},
]


def step_with(samplings):
    return Step([(3 + index % 5, 1) for index in range(len(samplings))], samplings=samplings)


def transformers_keeps(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    warpers = [transformers.TemperatureLogitsWarper(temperature)]
    warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    return transformers.LogitsProcessorList(warpers)(None, logits[None].float())[0] > -torch.inf


@pytest.mark.parametrize("find_cutoffs", [cutoff.find_cutoffs, cutoff_twin.find_cutoffs])
@pytest.mark.parametrize("logit_type", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("mean", [5, -20])
def test_cutoffs_keep_what_transformers_keeps(find_cutoffs, logit_type, mean):
    torch.manual_seed(1)
    step = step_with([Sampling(**settings) for settings in SETTINGS])
    logits = (mean + 3 * randn(len(SETTINGS), 9000)).to(logit_type)
    for row, lowest, settings in zip(logits, find_cutoffs(logits, step.batch, step.rows), SETTINGS, strict=True):
        # transformers cuts through a tie for top-p, where we keep all of it.
        expected = row >= row[transformers_keeps(row, **settings)].min()
        assert torch.equal(row.float() >= lowest, expected), settings


@pytest.mark.parametrize("vocab_size", [50, 9001])
def test_sampled_tokens_match_the_twin(vocab_size, dtype):
    torch.manual_seed(2)
    settings = [{}, {"temperature": 1.0, "top_k": 1}, *SETTINGS, {"temperature": 50.0}]
    step = step_with([Sampling(**each, seed=2**64 - 1 - index) for index, each in enumerate(settings)])
    logits = 2 * randn(len(settings), vocab_size, dtype=dtype)
    sampled = sampling.sample(logits, step.batch, step.rows)
    assert torch.equal(sampled, sampling_twin.sample(logits, step.batch, step.rows))
    assert sampled[:2].tolist() == logits[:2].argmax(1).tolist()


@pytest.mark.parametrize("sample", [sampling.sample, sampling_twin.sample])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_a_token_of_the_vocabulary(sample, value):
    step = step_with([Sampling(), *(Sampling(**settings) for settings in SETTINGS)])
    sampled = sample(torch.full((len(SETTINGS) + 1, 100), value, device=DEVICE), step.batch, step.rows)
    assert all(0 <= token_id < 100 for token_id in sampled.tolist())


@pytest.mark.parametrize("varied", ["seed", "sample_index", "position"])
def test_samples_follow_the_softmax(varied):
    count, logits = 3000, torch.tensor([2.0, 1.0, 0.5, 0.0, -1.0, -2.0], device=DEVICE)
    samplings = [Sampling(temperature=1.5, **{} if varied == "position" else {varied: index}) for index in range(count)]
    step = Step([(0, 1)] * count, samplings=samplings)
    if varied == "position":
        step.batch.lengths.copy_(integers(range(1, count + 1)))
    observed = sampling_twin.sample(logits.expand(count, -1), step.batch, step.rows).bincount(minlength=6)
    expected = count * (logits / 1.5).softmax(0)
    assert ((observed - expected) ** 2 / expected).sum() < 20.5  # chi-squared, 5 degrees of freedom, p = 0.001


def test_a_seed_keeps_its_tokens_from_release_to_release():
    step = step_with([Sampling(temperature=1.0, seed=7, sample_index=index) for index in range(4)])
    sampled = sampling.sample(torch.zeros(4, 1000, device=DEVICE), step.batch, step.rows)
    assert sampled.tolist() == [416, 286, 917, 736]


@pytest.mark.parametrize("kernel", [mask, mask_twin])
def test_a_mask_rules_out_the_ids_whose_bits_are_clear(kernel):
    allowed = torch.rand(2, 5001) < 0.5
    packed = np.packbits(np.pad(allowed.numpy(), ((0, 0), (0, 23))), axis=1, bitorder="little").view("<i4")
    logits = torch.randn(3, 5001, device=DEVICE)
    expected = logits.cpu().clone()
    expected[[2, 0]] = expected[[2, 0]].masked_fill(~allowed, -torch.inf)
    kernel.mask_logits(logits, torch.tensor([2, 0], dtype=torch.int32, device=DEVICE), torch.tensor(packed).to(DEVICE))
    assert torch.equal(logits.cpu(), expected)
