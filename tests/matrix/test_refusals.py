"""Each row of the product's table of refused pairs ends a start, with its reason, before any weight is read."""

import functools

import pytest

from splitserve.distributed.ranks import Ranks
from splitserve.errors import OptionError, StartupError
from splitserve.options import ServeOptions, from_mapping
from splitserve.options.compatibility import REFUSED, Feature, Kind
from splitserve.runner.startup import start_runner
from tiny_families import write_family, write_t5
from tiny_models import write_tiny_model
from tiny_poolers import write_modules, write_pooler
from tiny_vision import write_vision_model

TIERS = {"enable_hierarchical_cache": True}
SETTINGS = {
    Feature.ADAPTERS: {"enable_lora": True},
    Feature.COMPACT_JSON: {"constrained_json_disable_any_whitespace": True},
    Feature.DRAFT_HEAD: {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": "draft"},
    Feature.DRAFT_MODEL: {"speculative_draft_model_path": "draft"},
    Feature.EMBEDDING: {"is_embedding": True},
    Feature.EP: {"tp_size": 2, "ep_size": 2},
    Feature.FLASHINFER: {"decode_attention_backend": "fa3"},
    Feature.FP8_KV: {"kv_cache_dtype": "fp8_e4m3"},
    Feature.HOST_TIER: TIERS,
    Feature.IMAGE_LIMIT: {"max_image_tokens": 64},
    Feature.LATE_WRITES: TIERS | {"hicache_write_policy": "write_back"},
    Feature.MOVE_PORT: {"move_port": 9000},
    Feature.NGRAMS: {"speculative_algorithm": "NGRAM"},
    Feature.NO_PREFIX_CACHE: {"disable_radix_cache": True},
    Feature.OFFLOAD: {"cpu_offload_gb": 1},
    Feature.PP: {"pp_size": 2},
    Feature.PREFILL: {"disaggregation_mode": "prefill"},
    Feature.QUANTIZATION: {"quantization": "fp8"},
    Feature.QUANTIZED_WEIGHTS: {"torchao_config": "int8wo"},
    Feature.SPARSITY: {"enable_double_sparsity": True, "ds_channel_config_path": "channels.json"},
    Feature.SPECULATION: {"speculative_algorithm": "NGRAM"},
    Feature.TOKEN_MAP: {"speculative_token_map": "hot.pt"},
    Feature.TORCHAO: {"torchao_config": "int8wo"},
    Feature.TP: {"tp_size": 2},
    Feature.TREES: {"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 2},
    Feature.TWO_BATCHES: {"enable_two_batch_overlap": True, "enable_dp_attention": True, "tp_size": 2, "dp_size": 2},
    Feature.WHITESPACE_PATTERN: {"constrained_json_whitespace_pattern": " ?"},
    Feature.XGRAMMAR: {"grammar_backend": "xgrammar"},
}


def write_mean_pooler(folder):
    write_pooler(folder, "Qwen2Model")
    write_modules(folder, ["mean_tokens"])


WRITERS = {
    Kind.ALL_SLIDING: functools.partial(write_family, name="mistral"),
    Kind.CROSS_VISION: functools.partial(write_vision_model, family="mllama"),
    Kind.DENSE: write_tiny_model,
    Kind.ENCODER: functools.partial(write_pooler, architecture="BertModel"),
    Kind.ENCODER_DECODER: write_t5,
    Kind.FOREIGN: functools.partial(write_family, name="granite"),
    Kind.HYBRID: functools.partial(write_family, name="gemma3"),
    Kind.LATENT: functools.partial(write_family, name="deepseek-v2"),
    Kind.POOLING: functools.partial(write_pooler, architecture="Qwen2Model"),
    Kind.READS_EVERY_TOKEN: write_mean_pooler,
    Kind.TEXT_ONLY: write_tiny_model,
    Kind.TILED_VISION: functools.partial(write_vision_model, family="idefics3"),
}


@pytest.fixture(scope="module")
def hollow_model(tmp_path_factory):
    """Its files of weights are empty, so a start that gets as far as those says that it cannot read them."""

    @functools.cache
    def write(kind):
        WRITERS[kind](folder := tmp_path_factory.mktemp("model"))
        for path in folder.glob("*.safetensors"):
            path.write_bytes(b"")
        return folder

    return write


@pytest.fixture
def start(hollow_model, monkeypatch):
    """As one rank whose peers are not there. Its draft is of `draft_kind`."""

    def start(kind, settings, draft_kind=Kind.DENSE):
        if "speculative_draft_model_path" in settings:
            settings = settings | {"speculative_draft_model_path": hollow_model(draft_kind)}
        options = from_mapping(ServeOptions, {"model_path": hollow_model(kind), "device": "cpu"} | settings)
        monkeypatch.setattr(Ranks, "connect", lambda *_: Ranks(options.parallel))
        groups = options.model, options.runner, options.scheduler, options.adapters, options.speculation
        start_runner(*groups, member=object(), tiers=options.tiers)

    return start


def rows_with(other_type):
    rows = [row for row in REFUSED if isinstance(row.other, other_type)]
    return [pytest.param(row, id=f"{row.feature.name}+{row.other.name}") for row in rows]


def words_of(row):
    return f"{row.feature.value} cannot go with {row.other.value}: {row.reason}; {row.advice}"


@pytest.mark.parametrize("row", rows_with(Feature))
def test_two_flags_are_refused_as_the_options_are_read(row):
    with pytest.raises(OptionError) as refusal:
        from_mapping(ServeOptions, {"model_path": "any"} | SETTINGS[row.other] | SETTINGS[row.feature])
    assert str(refusal.value) == words_of(row)


@pytest.mark.parametrize("row", rows_with(Kind))
def test_a_feature_and_a_kind_of_model_are_refused_before_the_weights_load(row, start):
    with pytest.raises(StartupError) as refusal:
        start(row.other, SETTINGS[row.feature])
    assert str(refusal.value).endswith(words_of(row))


def test_a_draft_that_would_be_divided_is_refused_by_its_own_kind(start):
    with pytest.raises(StartupError, match="cannot be the draft model: --tp-size cannot go with a model that runs"):
        start(Kind.DENSE, SETTINGS[Feature.TP] | SETTINGS[Feature.DRAFT_MODEL], Kind.FOREIGN)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Kind.HYBRID, SETTINGS[Feature.LATE_WRITES] | {"disable_hybrid_swa_memory": True}),
        (Kind.HYBRID, SETTINGS[Feature.LATE_WRITES] | {"context_length": 8}),
        (Kind.ALL_SLIDING, SETTINGS[Feature.LATE_WRITES]),
        (Kind.POOLING, TIERS),
        (Kind.FOREIGN, {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}),
        (Kind.FOREIGN, SETTINGS[Feature.DRAFT_MODEL]),
        (Kind.ENCODER_DECODER, SETTINGS[Feature.NGRAMS]),
    ],
    ids=str,
)
def test_the_neighbours_of_refused_pairs_get_as_far_as_the_weights(kind, settings, start):
    with pytest.raises(StartupError, match=r"cannot read .*safetensors"):
        start(kind, settings)
