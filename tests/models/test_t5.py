import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import splitserve
from in_process_handoff import hand_off
from logit_rig import LogitRig, worst_error
from quantized_models import edit_checkpoint
from splitserve.errors import StartupError
from tiny_families import t5_logits, write_t5
from tiny_models import distinct_ids

SMALL = {"chunked_prefill_size": 24, "max_total_tokens": 128, "page_size": 4}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("is_flan", [False, True])
def test_t5_matches_in_a_mixed_batch_and_across_a_handoff(is_flan, device, tmp_path):
    model_path = write_t5(
        tmp_path, **{"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False} if is_flan else {}
    )
    if is_flan:
        edit_checkpoint(
            model_path, lambda tensors: tensors.update({"lm_head.weight": tensors["shared.weight"].flip(0)})
        )
    rig = LogitRig(model_path, device=device, **SMALL)
    prompts = [distinct_ids(33), distinct_ids(41), [7], distinct_ids(33), distinct_ids(25, start=1)]
    answers = rig.generate(prompts, 45, temperature=1.0)
    assert worst_error([answer.logits.cpu() for answer in answers], t5_logits(model_path, prompts, answers)) < 1e-4
    assert any(answer.num_preemptions for answer in answers)

    token_ids, cached_tokens = hand_off(model_path, prompts[1], 6, device=device, **SMALL)
    assert (token_ids, cached_tokens.peer) == (rig.generate([prompts[1]], 6)[0].token_ids, 41)


def test_only_an_equal_prompt_hits_and_its_copies_take_turns_in_the_encoder(tmp_path):
    model_path, prompt = write_t5(tmp_path), distinct_ids(33)
    rig, num_encoded = LogitRig(model_path, device="cpu", **SMALL | {"chunked_prefill_size": 70}), []
    rig.generate([prompt], 2)
    assert rig.generate([[*prompt, 7]], 2)[0].num_cached_tokens == 0
    rig.runner.forward.model.encoder[0].register_forward_pre_hook(lambda _, inputs: num_encoded.append(len(inputs[0])))
    answers = rig.generate([prompt] * 5, 2)
    assert worst_error([answer.logits for answer in answers], t5_logits(model_path, [prompt] * 5, answers)) < 1e-4
    assert ([answer.num_cached_tokens for answer in answers], num_encoded) == ([32] * 5, [66, 66, 33])


@pytest.mark.parametrize(
    ("settings", "reason"), [({"dtype": "float16"}, "overflow float16"), ({"is_embedding": True}, "only generate")]
)
def test_what_t5_cannot_do_is_refused(settings, reason, tmp_path):
    with pytest.raises(StartupError, match=reason):
        LogitRig(write_t5(tmp_path), device="cpu", **settings)


@pytest.mark.hub
def test_the_real_flan_t5_says_what_transformers_says():
    model_path = snapshot_download("google/flan-t5-small", allow_patterns=["*.json", "model.safetensors"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_path)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(model_path, dtype=torch.float32)
    prompts = ["Translate to German: The lighthouse keeper is asleep.", "What color is the sky?"]
    expected = [model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=16)[0] for prompt in prompts]
    with splitserve.Engine(model_path=model_path, device="cpu", max_total_tokens=256) as engine:
        replies = engine.generate(prompts, {"temperature": 0, "max_new_tokens": 16})
        assert [reply["output_ids"] for reply in replies] == [token_ids[1:].tolist() for token_ids in expected]
        assert [reply["text"] for reply in replies] == tokenizer.batch_decode(expected, skip_special_tokens=True)
        with pytest.raises(ValueError, match="goes to an encoder"):
            engine.generate(prompts[0], {"max_new_tokens": 1}, return_logprob=True, logprob_start_len=0)
