"""Tiny seeded models that take images, and transformers as the reference for what they should say."""

import base64
import copy
import functools
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image

from tiny_models import EOS_ID, tiny_tokenizer

QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
IMAGE_TEXT = {"idefics3": "<image>", "qwen2_vl": QWEN_IMAGE, "qwen2_5_vl": QWEN_IMAGE}
MLLAMA_IMAGE = "<|image|>"
SPECIAL_TOKENS = [
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
]
# Like SmolVLM's first one, it shows nothing of a content that is not a list of parts.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = {
    "vocab_size": 528,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": EOS_ID,
    "pad_token_id": 0,
}
QWEN_TEXT = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}


def image_text(family):
    return MLLAMA_IMAGE if family == "mllama" else IMAGE_TEXT[family]


def write_vision_model(folder, family, **text_settings):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_tokens([MLLAMA_IMAGE] if family == "mllama" else SPECIAL_TOKENS, special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", image_text(family))
    config, image_processor = _mllama(tokenizer, text_settings) if family == "mllama" else _describe(family, tokenizer)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            is_gain = parameter.dim() == 1 and name.endswith("weight")
            parameter.copy_(
                1 + 0.2 * noise if is_gain else 1.5 * noise * noise[0 if noise.dim() > 1 else ...].numel() ** -0.5
            )
    for part in (model, tokenizer, image_processor):
        part.save_pretrained(folder)
    if family == "qwen2_vl":
        _rewrite_as_published(folder)
    return str(folder)


def _rewrite_as_published(folder):
    """Qwen's own checkpoints have these files in an older form."""
    config = json.loads((folder / "config.json").read_text())
    del config["text_config"]
    config["vision_config"].pop("rope_parameters", None)
    rope = {"rope_theta": 100.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    files = {
        "config.json": config | TEXT | rope,
        "preprocessor_config.json": {"patch_size": 4, "min_pixels": 256, "max_pixels": 8192},
        "chat_template.json": {"chat_template": (folder / "chat_template.jinja").read_text()},
    }
    (folder / "chat_template.jinja").unlink()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def _mllama(tokenizer, text_settings):
    """As in Meta's, the image token is the first beyond the vocabulary."""
    tokenizer.bos_token = "<|im_start|>"
    text = TEXT | {"vocab_size": 512, "num_hidden_layers": 10, "cross_attention_layers": [3, 8]}
    tower = {"hidden_size": 16, "intermediate_size": 32, "attention_heads": 2, "image_size": 40, "patch_size": 8}
    tower |= {"num_hidden_layers": 2, "num_global_layers": 1}
    tower |= {"intermediate_layers_indices": [0, 1], "vision_output_dim": 48}
    config = transformers.MllamaConfig(text_config=text | text_settings, vision_config=tower, image_token_index=512)
    scaling = {"image_mean": [0.48, 0.45, 0.4], "image_std": [0.27, 0.26, 0.28]}
    return config, transformers.MllamaImageProcessorPil(size={"height": 40, "width": 40}, **scaling)


def _describe(family, tokenizer):
    if family == "idefics3":
        tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.Idefics3Config(
            text_config=TEXT | {"model_type": "llama"},
            vision_config=tower | {"image_size": 50, "patch_size": 8},  # as in SmolVLM, no multiple of the patch
            image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        )
        sizes = {"size": {"longest_edge": 100}, "max_image_size": {"longest_edge": 50}}
        return config, transformers.Idefics3ImageProcessorPil(**sizes)
    settings = {
        "text_config": copy.deepcopy(QWEN_TEXT),
        "image_token_id": tokenizer.convert_tokens_to_ids("<|image_pad|>"),
    }
    tower = {"depth": 2, "num_heads": 2, "patch_size": 4}
    if family == "qwen2_vl":
        tower |= {"embed_dim": 32, "hidden_size": 64}
        config = transformers.Qwen2VLConfig(vision_config=tower, tie_word_embeddings=True, **settings)
    else:
        tower |= {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64}
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
        config = transformers.Qwen2_5_VLConfig(vision_config=tower, **settings)
    return config, transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=256, max_pixels=8192)


@functools.cache
def _reference(model_path):
    model = transformers.AutoModelForImageTextToText.from_pretrained(model_path, dtype=torch.float32).eval()
    return model, transformers.AutoTokenizer.from_pretrained(model_path)


def reference_inputs(model_path, text, images, **settings):
    model, tokenizer = _reference(model_path)
    if not images:
        return dict(tokenizer(text, return_tensors="pt"))
    if model.config.model_type == "idefics3":
        image_processor = transformers.Idefics3ImageProcessorPil.from_pretrained(model_path, **settings)
        processor = transformers.Idefics3Processor(image_processor, tokenizer, model.model.image_seq_len)
        return dict(processor(text=text, images=list(images), return_tensors="pt"))
    if model.config.model_type == "mllama":
        image_processor = transformers.MllamaImageProcessorPil.from_pretrained(model_path, **settings)
        processor = transformers.MllamaProcessor(image_processor, tokenizer)
        return dict(processor(text=text, images=[list(images)], return_tensors="pt"))
    # Qwen's whole processor needs torchvision, for videos.
    pixels = transformers.Qwen2VLImageProcessorPil.from_pretrained(model_path, **settings)(images, return_tensors="pt")
    first, *others = text.split("<|image_pad|>")
    counts = (pixels["image_grid_thw"].prod(1) // 4).tolist()
    text = first + "".join("<|image_pad|>" * count + other for count, other in zip(counts, others, strict=True))
    inputs = tokenizer(text, return_tensors="pt")
    return {**inputs, **pixels, "mm_token_type_ids": (inputs["input_ids"] == model.config.image_token_id).int()}


def reference_answer(model_path, text, images, num_tokens, **settings):
    """The prompt's ids, the greedy ids with EOS ignored, and their logits."""
    inputs = reference_inputs(model_path, text, images, **settings)
    result = _reference(model_path)[0].generate(
        **inputs,
        max_new_tokens=num_tokens,
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    prompt_ids = inputs["input_ids"][0].tolist()
    return prompt_ids, result.sequences[0, len(prompt_ids) :].tolist(), torch.cat(result.logits)


def noise_image(width, height, seed=0):
    """Images of equal areas and seeds have the same bytes."""
    return Image.frombytes("RGB", (width, height), np.random.default_rng(seed).bytes(3 * width * height))


def file_of(image, file_format="PNG", **settings):
    image.save(file := io.BytesIO(), file_format, **settings)
    return file.getvalue()


def base64_of(image, file_format="PNG"):
    return base64.b64encode(file_of(image, file_format)).decode()


def data_url(image):
    return f"data:image/png;base64,{base64_of(image)}"
