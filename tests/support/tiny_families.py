"""A tiny model of each family that generates from text alone: its config class, and what differs from a tiny Llama."""

import torch
import transformers

from tiny_models import VOCAB_SIZE, write_seeded, write_tiny_model

WINDOW = 10
HYBRID = {
    "num_hidden_layers": 3,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
GEMMA = HYBRID | {"head_dim": 32, "query_pre_attn_scalar": 12}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e2},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024, "rope_theta": 1e4}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.9},
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.5, 2.0, 3.0, 5.0, 9.0, 17.0],
    "original_max_position_embeddings": 24,
}

OWN = {
    "mistral": ("Mistral", {"sliding_window": WINDOW}),
    "phi3": ("Phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 24}),
    "qwen2 with windows": ("Qwen2", HYBRID | {"use_sliding_window": True}),
    "gemma2": ("Gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}),
    "gemma3": ("Gemma3Text", GEMMA | {"rope_parameters": GEMMA3_ROPE}),
    "gpt2": ("GPT2", {}),
    "mixtral": ("Mixtral", {"num_local_experts": 4, "intermediate_size": 48}),
    "qwen3-moe": (
        "Qwen3Moe",
        {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "mlp_only_layers": [0]},
    ),
    "deepseek-v2": ("DeepseekV2", DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}),
    "deepseek-v3": ("DeepseekV3", DEEPSEEK | {"q_lora_rank": 32, "num_nextn_predict_layers": 0}),
}
FOREIGN = {
    "granite": ("Granite", {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "logits_scaling": 2.0}),
    "cohere2": ("Cohere2", HYBRID),
    "gpt-neox": ("GPTNeoX", {"num_key_value_heads": 4}),
    "opt": ("OPT", {"ffn_dim": 96}),
}


def write_family(folder, name, **overrides):
    stem, settings = (OWN | FOREIGN)[name]
    config_class = getattr(transformers, f"{stem}Config")
    return write_tiny_model(folder, config_class, **settings | {"pad_token_id": 0} | overrides)


def write_t5(folder, **overrides):
    sizes = {"d_model": 64, "d_kv": 12, "d_ff": 96, "num_layers": 2, "num_decoder_layers": 3, "num_heads": 3}
    buckets = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
    config = transformers.T5Config(vocab_size=VOCAB_SIZE, decoder_start_token_id=0, **sizes | buckets | overrides)
    return write_seeded(transformers.T5ForConditionalGeneration(config), folder, 0)


def t5_logits(model_path, prompts, answers):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(model_path).eval().requires_grad_(False)
    return [
        model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([[0, *answer.token_ids[:-1]]])).logits[0]
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
