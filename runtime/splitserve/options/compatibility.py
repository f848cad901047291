"""The pairs that a worker refuses at its start: two features, or a feature and a kind of model.

docs/compatibility.md is written from this table. A size that does not fit, or a flag that needs another, is no pair.
"""

from collections.abc import Set
from enum import Enum
from typing import NamedTuple

from splitserve.errors import OptionError, StartupError
from splitserve.options.adapters import AdapterOptions
from splitserve.options.groups import GuidanceOptions, HandoffOptions, ModelOptions, RunnerOptions, SchedulerOptions
from splitserve.options.parallel import ParallelOptions
from splitserve.options.speculation import SpeculationOptions
from splitserve.options.tiers import TierOptions


class Feature(Enum):
    """Each is named as an error names it. `features_in` finds them in the options."""

    ADAPTERS = "--enable-lora"
    COMPACT_JSON = "--constrained-json-disable-any-whitespace"
    DRAFT_HEAD = "an EAGLE or NEXTN draft"  # which only the draft's files tell
    DRAFT_MODEL = "--speculative-draft-model-path"
    EMBEDDING = "--is-embedding"
    EP = "--ep-size"
    FLASHINFER = "the attention backend flashinfer or fa3"
    FP8_KV = "--kv-cache-dtype"
    HOST_TIER = "--enable-hierarchical-cache"
    IMAGE_LIMIT = "--max-image-tokens"
    LATE_WRITES = "a --hicache-write-policy other than write_through"
    MOVE_PORT = "--move-port"
    NGRAMS = "--speculative-algorithm NGRAM"
    NO_PREFIX_CACHE = "--disable-radix-cache"
    OFFLOAD = "--cpu-offload-gb"
    PP = "--pp-size"
    PREFILL = "--disaggregation-mode prefill"
    QUANTIZATION = "--quantization"
    QUANTIZED_WEIGHTS = "quantized weights"  # by either flag, or in the checkpoint
    SPARSITY = "double sparsity"
    SPECULATION = "speculation"
    TOKEN_MAP = "--speculative-token-map"
    TORCHAO = "--torchao-config"
    TP = "--tp-size"
    TREES = "a --speculative-eagle-topk above 1"
    TWO_BATCHES = "--enable-two-batch-overlap"
    WHITESPACE_PATTERN = "--constrained-json-whitespace-pattern"
    XGRAMMAR = "--grammar-backend xgrammar"


class Kind(Enum):
    """A model may be of several. `loading/kinds.py` tells which."""

    ALL_SLIDING = "a model whose layers all have a sliding window"
    CROSS_VISION = "a model that attends to images across"
    DENSE = "a model without experts"
    ENCODER = "an encoder"
    ENCODER_DECODER = "an encoder-decoder model"
    FOREIGN = "a model that runs through transformers"
    HYBRID = "a model with both sliding and full layers"
    LATENT = "a model with latent attention (MLA)"
    POOLING = "a model that embeds or classifies"
    READS_EVERY_TOKEN = "an encoder, or a model that pools more than its last token"
    TEXT_ONLY = "a model of text alone"
    TILED_VISION = "a model that cuts images into tiles"


class Refusal(NamedTuple):
    feature: Feature
    other: Feature | Kind
    reason: str
    advice: str = "leave one out"


F, K = Feature, Kind
_OTHER_SHAPES = "use --tp-size or --dp-size"
_MERGE = "merge the adapter into the weights"
_DENSELY = "leave --enable-double-sparsity out"

REFUSED = (
    Refusal(F.HOST_TIER, F.NO_PREFIX_CACHE, "the tiers extend the prefix cache", "drop --disable-radix-cache"),
    Refusal(
        F.MOVE_PORT, F.PREFILL, "a prefill worker offers all KV on one port", "use --disaggregation-bootstrap-port"
    ),
    Refusal(F.NGRAMS, F.DRAFT_MODEL, "NGRAM takes no draft model"),
    Refusal(F.NGRAMS, F.TOKEN_MAP, "NGRAM has no output layer to cut down"),
    Refusal(F.NGRAMS, F.TREES, "NGRAM drafts only chains"),
    Refusal(F.PP, F.TREES, "a pipeline can verify only chains", "pass --speculative-eagle-topk 1"),
    Refusal(F.SPARSITY, F.SPECULATION, "a pass that verifies drafts attends to every token"),
    Refusal(F.TORCHAO, F.QUANTIZATION, "both choose the format of the weights"),
    Refusal(F.TWO_BATCHES, F.FLASHINFER, "FlashInfer takes one batch at a time"),
    Refusal(F.TWO_BATCHES, F.OFFLOAD, "offloaded layers take one batch at a time"),
    Refusal(F.WHITESPACE_PATTERN, F.COMPACT_JSON, "both choose the whitespace"),
    Refusal(F.WHITESPACE_PATTERN, F.XGRAMMAR, "xgrammar takes no such pattern", "use llguidance"),
    Refusal(F.ADAPTERS, K.ENCODER, "it takes no LoRA adapter", _MERGE),
    Refusal(F.ADAPTERS, K.FOREIGN, "it has no layer that can take an adapter", _MERGE),
    Refusal(F.DRAFT_HEAD, K.FOREIGN, "it gives a head no hidden states", "use STANDALONE or NGRAM"),
    Refusal(F.DRAFT_MODEL, K.ENCODER_DECODER, "it takes no draft model", "use --speculative-algorithm NGRAM"),
    Refusal(F.EMBEDDING, K.ENCODER_DECODER, "it can only generate", "leave the flag out"),
    Refusal(F.EP, K.DENSE, "there are no experts to deal out", "leave the flag out"),
    Refusal(F.FP8_KV, K.ENCODER, "it keeps no KV", "leave the flag out"),
    Refusal(F.HOST_TIER, K.READS_EVERY_TOKEN, "it can reuse no cached KV", "leave the flag out"),
    Refusal(F.IMAGE_LIMIT, K.POOLING, "it takes no images", "leave the flag out"),
    Refusal(F.IMAGE_LIMIT, K.TEXT_ONLY, "it takes no images", "leave the flag out"),
    Refusal(F.IMAGE_LIMIT, K.TILED_VISION, "its tiles have one size", "get fewer with --mm-process-config"),
    Refusal(
        F.LATE_WRITES,
        K.HYBRID,
        "the KV of sliding layers is gone by then",
        "use write_through, or add --disable-hybrid-swa-memory",
    ),
    Refusal(F.PP, K.CROSS_VISION, "some layers keep their KV in the pages of others", _OTHER_SHAPES),
    Refusal(F.PP, K.ENCODER, "its layers need more than the hidden states", _OTHER_SHAPES),
    Refusal(F.PP, K.FOREIGN, "its layers cannot be divided", "use --dp-size"),
    Refusal(F.QUANTIZED_WEIGHTS, K.FOREIGN, "it has no layer that can be quantized", "serve it unquantized"),
    Refusal(F.SPARSITY, K.POOLING, "it generates no tokens, and only those attend sparsely", _DENSELY),
    Refusal(F.SPARSITY, K.ALL_SLIDING, "such layers stay dense", _DENSELY),
    Refusal(F.SPARSITY, K.CROSS_VISION, "it attends to the output of an encoder", _DENSELY),
    Refusal(F.SPARSITY, K.ENCODER_DECODER, "it attends to the output of an encoder", _DENSELY),
    Refusal(F.SPARSITY, K.LATENT, "it has no keys to take channels from", _DENSELY),
    Refusal(F.SPECULATION, K.POOLING, "it generates no text", "leave its flags out"),
    Refusal(F.TP, K.FOREIGN, "its layers cannot be divided", "use --dp-size"),
    Refusal(F.TWO_BATCHES, K.DENSE, "no tokens travel to experts", "leave the flag out"),
)


def refuse_pairs(present: Set[Feature | Kind]) -> None:
    """Raises `StartupError` for the first row that has both its sides present: an `OptionError`, if flags set both."""
    for feature, other, reason, advice in REFUSED:
        if feature in present and other in present:
            error = OptionError if isinstance(other, Feature) else StartupError
            raise error(f"{feature.value} cannot go with {other.value}: {reason}; {advice}")


def features_in(*groups: object) -> set[Feature]:
    """Those that any of these groups of options turns on."""
    features = {feature for group in groups for feature, is_on in _switches(group).items() if is_on}
    if any(isinstance(group, RunnerOptions) and group.disable_hybrid_swa_memory for group in groups):
        features.discard(F.LATE_WRITES)  # sliding layers then keep their KV as long as full ones
    return features


def _switches(group: object) -> dict[Feature, object]:
    match group:
        case AdapterOptions():
            return {F.ADAPTERS: group.is_enabled}
        case GuidanceOptions():
            return {
                F.COMPACT_JSON: group.constrained_json_disable_any_whitespace,
                F.WHITESPACE_PATTERN: group.constrained_json_whitespace_pattern is not None,
                F.XGRAMMAR: group.grammar_backend == "xgrammar",
            }
        case HandoffOptions():
            return {F.MOVE_PORT: group.move_port, F.PREFILL: group.role == "prefill"}
        case ModelOptions():
            return {
                F.EMBEDDING: group.is_embedding,
                F.QUANTIZATION: group.quantization not in (None, "unquant"),
                F.TORCHAO: group.torchao_config,
            }
        case ParallelOptions():
            return {
                F.EP: group.ep_size > 1,
                F.PP: group.pp_size > 1,
                F.TP: group.num_parts > 1,
                F.TWO_BATCHES: group.enable_two_batch_overlap,
            }
        case RunnerOptions():
            backends = {group.attention_backend, group.prefill_attention_backend, group.decode_attention_backend}
            return {
                F.FLASHINFER: backends & {"flashinfer", "fa3"},
                F.FP8_KV: group.kv_cache_dtype != "auto",
                F.IMAGE_LIMIT: group.max_image_tokens,
                F.OFFLOAD: group.cpu_offload_gb,
                F.SPARSITY: group.enable_double_sparsity,
            }
        case SchedulerOptions():
            return {F.NO_PREFIX_CACHE: group.disable_radix_cache}
        case SpeculationOptions():
            return {
                F.DRAFT_MODEL: group.speculative_draft_model_path,
                F.NGRAMS: group.speculative_algorithm == "NGRAM",
                F.SPECULATION: group.is_enabled,
                F.TOKEN_MAP: group.speculative_token_map,
                F.TREES: (group.speculative_eagle_topk or 1) > 1,
            }
        case TierOptions():
            is_late = group.hicache_write_policy != "write_through"
            return {F.HOST_TIER: group.enable_hierarchical_cache, F.LATE_WRITES: is_late}
    return {}
