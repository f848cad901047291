"""Tiny drafts in their published layouts, and their forward passes in plain torch."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tiny_families import write_family

NUM_HEADS, NUM_KV_HEADS, MLP_WIDTH, EPS, THETA = 4, 2, 48, 1e-5, 500.0


def write_cousin(model_path, folder, noise=0.25):
    """The same model with blurred weights: a draft that is right only some of the time."""
    shutil.copytree(model_path, folder)
    generator, weights = torch.Generator().manual_seed(1), load_file(folder / "model.safetensors")
    blurred = {
        name: each + noise * each.std() * torch.randn(each.shape, generator=generator) for name, each in weights.items()
    }
    save_file(blurred, folder / "model.safetensors")
    return str(folder)


def _random(shapes):
    generator = torch.Generator().manual_seed(2)
    noises = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {
        name: 1 + 0.2 * each if "norm" in name else 1.5 * each * each.shape[-1] ** -0.5 for name, each in noises.items()
    }


def _layer_shapes(prefix, width, num_inputs):
    kv_width = width // NUM_HEADS * NUM_KV_HEADS
    shapes = {
        "self_attn.q_proj": (width, num_inputs),
        "self_attn.k_proj": (kv_width, num_inputs),
        "self_attn.v_proj": (kv_width, num_inputs),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (MLP_WIDTH, width),
        "mlp.up_proj": (MLP_WIDTH, width),
        "mlp.down_proj": (width, MLP_WIDTH),
        "post_attention_layernorm": (width,),
    }
    return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


def _norm(inputs, weight):
    return functional.rms_norm(inputs, weight.shape, weight, EPS)


class PlainHead:
    def __init__(self, model_path):
        self.target = transformers.AutoModelForCausalLM.from_pretrained(model_path).eval().requires_grad_(False)
        self.vocab_size, self.target_width = self.target.config.vocab_size, self.target.config.hidden_size
        self.embeddings, self.token_ids = self.target.get_input_embeddings().weight, torch.arange(self.vocab_size)

    def save(self, folder, settings, is_pickled=False):
        folder.mkdir(exist_ok=True)
        sizes = {"num_attention_heads": NUM_HEADS, "num_key_value_heads": NUM_KV_HEADS, "intermediate_size": MLP_WIDTH}
        usual = {"model_type": "llama", "vocab_size": self.vocab_size, "rms_norm_eps": EPS, "rope_theta": THETA}
        (folder / "config.json").write_text(json.dumps(usual | sizes | {"num_hidden_layers": 1} | settings))
        if is_pickled:
            torch.save(self.weights, folder / "pytorch_model.bin")
        else:
            save_file(self.weights, folder / "model.safetensors")
        self.path = str(folder)

    def logprobs(self, known_ids, path):
        """By the target's ids, of the draft after the known tokens and the drafts on `path`."""
        states = self.features(self.target(torch.tensor([known_ids[:-1]]), output_hidden_states=True).hidden_states)
        for depth in range(len(path) + 1):
            last = self.run(self.embeddings[[*known_ids[1:], *path[:depth]]], states)[-1:]
            states = torch.cat([states, last])
        return torch.full((self.vocab_size,), -torch.inf).index_copy(
            0, self.token_ids, self.logits(last[0]).log_softmax(0)
        )

    def features(self, hidden_states):
        return hidden_states[-1][0]

    def logits(self, state):
        return self.target.lm_head.weight[self.token_ids] @ state

    def layer(self, prefix, inputs, residual):
        def project(name, values):
            return functional.linear(
                values, self.weights[f"{prefix}.{name}.weight"], self.weights.get(f"{prefix}.{name}.bias")
            )

        head_dim = residual.shape[1] // NUM_HEADS
        queries, keys, values = (
            project(f"self_attn.{each}_proj", inputs).unflatten(1, (-1, head_dim)).transpose(0, 1) for each in "qkv"
        )
        turns = torch.polar(
            torch.ones(1), torch.arange(len(inputs))[:, None] * THETA ** -(torch.arange(0, head_dim, 2) / head_dim)
        )
        queries, keys = (torch.complex(*each.chunk(2, dim=2)) * turns for each in (queries, keys))
        queries, keys = (torch.cat([each.real, each.imag], dim=2) for each in (queries, keys))
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        hidden = residual + project("self_attn.o_proj", attended.transpose(0, 1).flatten(1))
        normed = _norm(hidden, self.weights[f"{prefix}.post_attention_layernorm.weight"])
        return hidden + project(
            "mlp.down_proj", functional.silu(project("mlp.gate_proj", normed)) * project("mlp.up_proj", normed)
        )


class PlainEagle(PlainHead):
    def __init__(self, model_path, folder, is_qwen=False):
        super().__init__(model_path)
        width = self.target_width
        shapes = {"fc.weight": (width, 2 * width), **_layer_shapes("layers.0", width, width)}
        if is_qwen:
            shapes |= {
                f"layers.0.self_attn.{each}_proj.bias": shapes[f"layers.0.self_attn.{each}_proj.weight"][:1]
                for each in "qkv"
            }
        self.weights = _random(shapes | ({} if is_qwen else {"fc.bias": (width,), "embed_tokens.weight": (3, 3)}))
        names = {"architectures": ["Qwen2ForCausalLMEagle" if is_qwen else "LlamaForCausalLMEagle"]}
        self.save(
            folder,
            names | {"hidden_size": width, "model_type": "qwen2" if is_qwen else "llama"},
            is_pickled=not is_qwen,
        )

    def run(self, embeddings, states):
        joined = functional.linear(
            torch.cat([embeddings, states], dim=1), self.weights["fc.weight"], self.weights.get("fc.bias")
        )
        return self.layer("layers.0", joined, joined)


class PlainEagle3(PlainHead):
    def __init__(self, model_path, folder, width=None, hot_ids=None, outputs=None, is_new=False):
        """The new layout has its layers by number, two of them here, and every optional norm."""
        super().__init__(model_path)
        width, count = width or self.target_width, self.target.config.num_hidden_layers
        self._inputs = [2, count // 2, count - 3] if outputs is None else [each + 1 for each in outputs]
        self._first, self._is_new = "layers.0" if is_new else "midlayer", is_new
        self._norms_residual = False
        features_width = len(self._inputs) * self.target_width
        shapes = {"fc.weight": (width, features_width), **_layer_shapes(self._first, width, 2 * width)}
        norms = ["norm", f"{self._first}.input_layernorm", f"{self._first}.hidden_norm"]
        settings = {"architectures": ["LlamaForCausalLMEagle3"], "hidden_size": width, "draft_vocab_size": None}
        if is_new:
            norms.append("layers.1.input_layernorm")
            shapes |= _layer_shapes("layers.1", width, width) | {
                "input_norm.weight": (features_width,),
                "fc.bias": (width,),
            }
            shapes |= {f"fc_norm.{index}.weight": (self.target_width,) for index in range(len(self._inputs))}
            settings |= dict.fromkeys(("norm_before_fc", "fc_norm", "norm_output", "bias"), True) | {
                "num_hidden_layers": 2
            }
        if width != self.target_width:
            shapes["embed_tokens.weight"], settings["target_hidden_size"] = (self.vocab_size, width), self.target_width
        if hot_ids:
            shapes["lm_head.weight"], settings["draft_vocab_size"] = (len(hot_ids), width), len(hot_ids)
        if outputs is not None:
            settings["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": outputs}
        self.weights = _random(shapes | {f"{name}.weight": (width,) for name in norms})
        if hot_ids:
            self.token_ids = torch.tensor(hot_ids)
            self.weights["d2t"] = self.token_ids - torch.arange(len(hot_ids))
            self.weights["t2d"] = torch.isin(torch.arange(self.vocab_size), self.token_ids)
        self.embeddings = self.weights.get("embed_tokens.weight", self.embeddings)
        self.save(folder, settings)

    def save_as_speculator(self):
        """In the layout of the `speculators` library."""
        folder, self._norms_residual = Path(self.path), True
        layer = json.loads((folder / "config.json").read_text())
        for name in ("architectures", "eagle_config"):
            layer.pop(name, None)
        settings = {
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "draft_vocab_size": layer.pop("draft_vocab_size"),
            "target_hidden_size": None,
            "eagle_aux_hidden_state_layer_ids": self._inputs,
            "norm_before_residual": True,
            "transformer_layer_config": layer,
        }
        (folder / "config.json").write_text(json.dumps(settings))
        renamed = {name.replace("midlayer", "layers.0"): each for name, each in self.weights.items()}
        save_file(renamed | {"embed_tokens.weight": self.embeddings.data}, folder / "model.safetensors")

    def features(self, hidden_states):
        joined = torch.cat([hidden_states[layer][0] for layer in self._inputs], dim=1)
        if self._is_new:
            parts = _norm(joined, self.weights["input_norm.weight"]).chunk(len(self._inputs), dim=1)
            joined = torch.cat(
                [_norm(part, self.weights[f"fc_norm.{index}.weight"]) for index, part in enumerate(parts)], 1
            )
        return functional.linear(joined, self.weights["fc.weight"], self.weights.get("fc.bias"))

    def run(self, embeddings, states):
        weights, first = self.weights, self._first
        both = (
            _norm(embeddings, weights[f"{first}.input_layernorm.weight"]),
            _norm(states, weights[f"{first}.hidden_norm.weight"]),
        )
        hidden = self.layer(first, torch.cat(both, dim=1), both[1] if self._norms_residual else states)
        if not self._is_new:
            return hidden
        return _norm(
            self.layer("layers.1", _norm(hidden, weights["layers.1.input_layernorm.weight"]), hidden),
            weights["norm.weight"],
        )

    def logits(self, state):
        head = self.weights.get("lm_head.weight", self.target.lm_head.weight)
        return head @ (state if self._is_new else _norm(state, self.weights["norm.weight"]))


class PlainNextToken(PlainHead):
    """Writes the target too. The layer itself is that of a one-layer model in transformers."""

    def __init__(self, folder, vocab_size):
        usual = {"vocab_size": vocab_size, "rms_norm_eps": EPS}
        self.path = write_family(folder / "model", "deepseek-v3", **usual, num_nextn_predict_layers=1)
        super().__init__(self.path)
        alone = write_family(folder / "layer", "deepseek-v3", **usual, num_hidden_layers=1, first_k_dense_replace=0)
        self._alone, width = (
            transformers.AutoModel.from_pretrained(alone).eval().requires_grad_(False),
            self.target_width,
        )
        self.weights = _random(
            {"enorm.weight": (width,), "hnorm.weight": (width,), "eh_proj.weight": (width, 2 * width)}
        )
        stored = load_file(Path(alone, "model.safetensors"))
        layer = {name.removeprefix("model.layers.0."): each for name, each in stored.items() if "layers.0." in name}
        layer |= self.weights | {
            "shared_head.norm.weight": stored["model.norm.weight"],
            "shared_head.head.weight": stored["lm_head.weight"],
        }
        file = Path(self.path, "model.safetensors")
        whole = {name: each.clone() for name, each in load_file(file).items()}
        file.unlink()
        save_file(whole | {f"model.layers.2.{name}": each for name, each in layer.items()}, file)

    def run(self, embeddings, states):
        both = _norm(embeddings, self.weights["enorm.weight"]), _norm(states, self.weights["hnorm.weight"])
        return self._alone(
            inputs_embeds=(torch.cat(both, dim=1) @ self.weights["eh_proj.weight"].T)[None]
        ).last_hidden_state[0]


class PlainStandalone:
    def __init__(self, path):
        self.path, self._model = path, transformers.AutoModelForCausalLM.from_pretrained(path).requires_grad_(False)

    def logprobs(self, known_ids, path):
        return self._model(torch.tensor([[*known_ids, *path]])).logits[0, -1].log_softmax(0)


def best_paths(draft, known_ids, depth, width, num_nodes):
    """The drafts of a greedy round: the likeliest of all children of each level's likeliest nodes."""
    scores, level = {}, {(): 0.0}
    for _ in range(depth):
        level = {
            (*path, token_id): level[path] + min(logprob, -1e-3)
            for path in sorted(level, key=level.get, reverse=True)[:width]
            for logprob, token_id in zip(
                *(each.tolist() for each in draft.logprobs(known_ids, path).topk(width)), strict=True
            )
        }
        scores |= level
    return set(sorted(scores, key=scores.get, reverse=True)[: num_nodes - 1])
