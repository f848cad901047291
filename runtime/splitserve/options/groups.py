"""The options of `splitserve serve` and `splitserve router`, grouped by the part that reads them."""

from dataclasses import MISSING, dataclass, fields
from typing import Annotated, Literal

from msgspec import Meta

from splitserve.errors import OptionError
from splitserve.options.media import check_media_options
from splitserve.options.parallel import RoutingPolicy
from splitserve.options.parsing import option
from splitserve.options.sglang import ATTENTION_BACKENDS, TRANSFER_BACKENDS
from splitserve.options.values import flag_of

Count = Annotated[int, Meta(ge=1)]
Index = Annotated[int, Meta(ge=0)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Seconds = Annotated[float, Meta(gt=0, le=1_000_000)]
Fraction = Annotated[float, Meta(gt=0, le=1)]
AttentionBackend = Literal["triton", "cudnn", "flashinfer", "fa3", "torch_native"]
SchedulePolicy = Literal["fcfs", "lpm", "dfs-weight", "lof", "random"]
QuantizationMethod = Literal[
    "fp8", "w8a8_fp8", "w8a8_int8", "compressed-tensors", "awq", "awq_marlin", "gptq", "gptq_marlin", "gguf", "unquant"
]
TORCHAO_CONFIGS = (
    *("int8wo", "int4wo-32", "int4wo-64", "int4wo-128", "int4wo-256"),
    *("fp8wo", "fp8dq-per_row", "fp8dq-per_tensor"),
)
Role = Literal["unified", "prefill", "decode"]
TransferBackend = Literal["auto", "cuda_ipc", "nixl", "mooncake", "tcp"]
ToolCallParser = Literal[
    "llama3", "pythonic", "qwen", "qwen25", "hermes", "qwen3_coder", "mistral", "deepseekv3", "deepseekv31"
]
ReasoningParser = Literal["deepseek-r1", "deepseek-v3", "qwen3", "qwen3-thinking", "glm45", "kimi", "mistral"]


@dataclass(frozen=True)
class ModelOptions:
    model_path: str = option(
        MISSING, "A folder, a Hugging Face repository or s3://bucket/path, or a GGUF file in one.", aliases=("model",)
    )
    tokenizer_path: str | None = option(None, "Where the tokenizer is, if not with the model.")
    revision: str | None = option(None, "The hub branch, tag or commit.")
    download_dir: str | None = option(None, "Where files from the hub or S3 are kept, instead of under ~/.cache.")
    load_format: Literal["auto", "safetensors", "gguf", "dummy"] = option(
        "auto",
        "`gguf` prefers a GGUF file to safetensors beside it. `dummy` makes up seeded weights from config.json alone.",
    )
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = option(
        "auto", "The type of weights, activations and KV. `auto` takes the checkpoint's."
    )
    quantization: QuantizationMethod | None = option(
        None, "`fp8` quantizes while loading. The others only confirm the format of a quantized checkpoint."
    )
    torchao_config: str = option("", f"Quantize while loading, as one of: {', '.join(TORCHAO_CONFIGS)}.")
    context_length: Count | None = option(None, "The most tokens in a prompt plus its answer. Default: the model's.")
    allow_longer_context: bool = option(
        False, "Accept a --context-length above the model's own, beyond which its answers degrade."
    )
    is_embedding: bool = option(False, "Embed with a checkpoint whose config.json says that it generates.")
    json_model_override_args: str = option("{}", "Settings that replace those of config.json.", is_json=True)
    weight_version: str = option("default", "The label of these weights in replies, until an update sets another.")
    disable_weight_updates: bool = option(False, "Refuse to change the weights or their label while running.")

    def __post_init__(self) -> None:
        if self.torchao_config not in ("", *TORCHAO_CONFIGS):
            raise OptionError(
                f"--torchao-config: {self.torchao_config!r} is not supported; these are: {', '.join(TORCHAO_CONFIGS)}"
            )


@dataclass(frozen=True)
class RunnerOptions:
    device: str = option("auto", "A torch device type, such as `cuda` or `cpu`. `auto` takes a GPU if there is one.")
    base_gpu_id: Index = option(0, "The index of the GPU to use, or of the first.")
    mem_fraction_static: Fraction | None = option(
        None, "The share of the device's memory, or of the container's limit, for weights plus KV. Default: automatic."
    )
    max_total_tokens: Count | None = option(None, "A cap on the tokens in the KV pool.")
    kv_cache_dtype: Literal["auto", "fp8_e4m3", "fp8_e5m2"] = option(
        "auto", "The type of cached keys and values. `auto` is the model's, and FP8 fits twice the tokens of 16 bits."
    )
    page_size: Count = option(16, "Tokens in a KV page, a power of two. Prefix hits come in whole pages.")
    swa_full_tokens_ratio: Fraction | None = option(
        None,
        "For a model with both kinds of layer, the sliding ones' tokens of KV as a share of the full ones'. "
        "Default: four windows in each context length, and at least 0.15.",
    )
    disable_hybrid_swa_memory: bool = option(False, "Keep the KV of sliding layers for all tokens, as for full ones.")
    max_image_tokens: Count | None = option(
        None, "For Qwen-VL, the tokens to which a larger image is scaled down. Fewer leave more memory for KV."
    )
    attention_backend: AttentionBackend | None = option(
        None,
        "The attention kernels. Default: the fastest on the device. `cudnn` prefills, and leaves decode to triton. "
        "`flashinfer` is an extra, which `fa3` also selects.",
        stand_ins=ATTENTION_BACKENDS,
    )
    prefill_attention_backend: AttentionBackend | None = option(
        None, "The same, for prefill alone.", stand_ins=ATTENTION_BACKENDS
    )
    decode_attention_backend: Literal["triton", "flashinfer", "fa3", "torch_native"] | None = option(
        None, "The same, for decode alone.", stand_ins=ATTENTION_BACKENDS
    )
    disable_cuda_graph: bool = option(
        False,
        "Launch each kernel from Python instead of replaying CUDA graphs.",
        aliases=("disable_decode_cuda_graph",),
    )
    cuda_graph_max_bs: Count | None = option(
        None, "The largest decode batch that gets a CUDA graph.", aliases=("cuda_graph_max_bs_decode",)
    )
    cuda_graph_bs: tuple[Count, ...] | None = option(
        None,
        "The decode batch sizes that get CUDA graphs. One above --cuda-graph-max-bs, --max-running-requests or "
        "--chunked-prefill-size is lowered to the least of those, with a warning.",
        aliases=("cuda_graph_bs_decode",),
    )
    enable_nan_detection: bool = option(
        False, "Fail a request whose logits hold NaN, instead of drawing among the rest."
    )
    cpu_offload_gb: Annotated[float, Meta(ge=0, le=1e6)] = option(
        0.0, "GiB of the GPU's memory to save, by keeping layers in host memory and copying them in for every step."
    )
    enable_memory_saver: bool = option(False, "Keep weights and KV in memory that /release_memory_occupation can free.")
    enable_double_sparsity: bool = option(False, "Decode long sequences by attending to a few tokens, approximately.")
    ds_channel_config_path: str | None = option(None, "Its channel file, from `splitserve calibrate` or for SGLang.")
    ds_heavy_channel_num: Count = option(32, "The channels of a key that its scores are estimated from, in eights.")
    ds_heavy_token_num: Count = option(256, "The tokens that each head attends to.")
    ds_heavy_channel_type: Literal["qk", "q", "k"] = option("qk", "Which of the file's rankings of channels to use.")
    ds_sparse_decode_threshold: Index = option(4096, "A request with fewer tokens than this attends to them all.")

    def __post_init__(self) -> None:
        if self.enable_double_sparsity and self.ds_channel_config_path is None:
            raise OptionError("--enable-double-sparsity needs a --ds-channel-config-path from `splitserve calibrate`")
        for field in fields(self) if not self.enable_double_sparsity else ():
            if field.name.startswith("ds_") and getattr(self, field.name) != field.default:
                raise OptionError(f"{flag_of(field.name)} needs --enable-double-sparsity")
        if self.ds_heavy_channel_num % 8:  # pages move as whole words
            raise OptionError(f"--ds-heavy-channel-num: {self.ds_heavy_channel_num} is not a multiple of 8")
        if self.page_size & (self.page_size - 1):
            raise OptionError(f"--page-size: {self.page_size} is not a power of two")


@dataclass(frozen=True)
class SchedulerOptions:
    max_running_requests: Count = option(256, "The most requests that hold device state at once.")
    max_queued_requests: Count = option(262144, "The most requests that wait in an engine. Further ones get a 503.")
    chunked_prefill_size: int = option(
        8192, "The token budget of one step; longer prompts take several. -1 raises it to the context length."
    )
    schedule_policy: SchedulePolicy = option(
        "fcfs",
        "Who is admitted first among equal priorities: the oldest (`fcfs`), the longest cached prefix (`lpm`), the "
        "prefix that most share (`dfs-weight`), the longest answer (`lof`), or any (`random`).",
    )
    disable_radix_cache: bool = option(False, "Do not reuse the KV of earlier requests' prefixes.")
    disable_overlap_schedule: bool = option(False, "Wait for each step before planning the next.")
    decode_log_interval: Count = option(40, "Steps between status lines, which come at most once a second.")

    def __post_init__(self) -> None:
        if self.chunked_prefill_size < 1 and self.chunked_prefill_size != -1:
            raise OptionError(f"--chunked-prefill-size: {self.chunked_prefill_size} must be positive, or -1")


@dataclass(frozen=True)
class GuidanceOptions:
    grammar_backend: Literal["llguidance", "xgrammar", "outlines", "none"] = option(
        "llguidance",
        "What enforces grammars. `xgrammar` is an extra, `outlines` gives the default, `none` refuses them.",
    )
    grammar_compile_timeout: Seconds = option(30.0, "Seconds that a grammar gets to compile, its wait included.")
    constrained_json_whitespace_pattern: str | None = option(
        None, "A regex for the whitespace between the parts of JSON, with llguidance. Default: up to 32 characters."
    )
    constrained_json_disable_any_whitespace: bool = option(
        False, "Keep JSON on one line, with a space after each comma and colon."
    )
    enable_custom_logit_processor: bool = option(False, "Let requests name a built-in or installed logit processor.")


@dataclass(frozen=True)
class SessionOptions:
    max_sessions: Count = option(1024, "The most open sessions in an engine. Opening another gets a 503.")
    session_timeout: Seconds = option(3600.0, "Seconds after its last use at which a session is closed.")


@dataclass(frozen=True)
class HandoffOptions:
    disaggregation_mode: Literal["null", "prefill", "decode"] = option(
        "null", "The role that this worker prefers. `null` is a unified worker."
    )
    disaggregation_bootstrap_port: Port = option(8998, "Where a prefill worker offers KV. 0 takes any free port.")
    disaggregation_timeout: Seconds = option(
        30.0, "Seconds that either side of a handoff waits for a peer that is absent or silent."
    )
    disaggregation_transfer_backend: TransferBackend = option(
        "auto",
        "How KV moves. `auto` takes the first of `cuda_ipc` and `nixl` that works for a pair. `tcp` is the fallback "
        "of each. `nixl` and `mooncake` are extras.",
        stand_ins=TRANSFER_BACKENDS,
    )
    move_port: Port = option(0, "Where a worker with no bootstrap port offers KV as it drains. 0 takes any free port.")

    @property
    def role(self) -> Role:
        return "unified" if self.disaggregation_mode == "null" else self.disaggregation_mode


@dataclass(frozen=True)
class ClusterOptions:
    cluster_secret_file: str | None = option(
        None, "A file with the secret that routers and workers of one service prove to each other."
    )
    allow_unauthenticated_peers: bool = option(
        False, "With no secret, open the engine and bootstrap ports on --host anyway, not only on loopback."
    )
    engine_port: Port = option(0, "Where routers reach this worker's engine. 0 takes any free port.")
    replica_slot: Index = option(0, "This worker's place among those of its role; it sets the DP rank.")


@dataclass(frozen=True)
class FrontendOptions:
    """What a router must know to answer as the worker itself would. Routers fetch these from workers."""

    served_model_name: str | None = option(None, "The model's name in the API. Default: the model path.")
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: take and return token ids alone.")
    chat_template: str | None = option(None, "A Jinja file to use instead of the model's chat template.")
    stream_interval: Count = option(1, "Tokens in each event of a stream after the first, unless its request says.")
    incremental_streaming_output: bool = option(
        False, "An event of `/generate` holds only the new text, ids and output logprobs.", aliases=("stream_output",)
    )
    allow_auto_truncate: bool = option(False, "Cut a prompt or a token limit that does not fit, and do not refuse it.")
    preferred_sampling_params: str | None = option(
        None, "A JSON object of sampling fields, for requests that leave them out.", is_json=True
    )
    sampling_defaults: Literal["model", "openai"] = option(
        "model", "With `model`, a chat takes the sampling fields that it leaves out from generation_config.json."
    )
    random_seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = option(
        None, "Seeds the sequence from which requests without a seed draw theirs, in the order of their arrival."
    )
    tool_call_parser: ToolCallParser | None = option(
        None, "The format of the model's tool calls. Default: the one in its chat template."
    )
    reasoning_parser: ReasoningParser | None = option(
        None, "The format of the model's reasoning. Default: the one in its chat template, if any."
    )
    allowed_media_hosts: tuple[str, ...] = option(
        (), "The only hosts, as HOST or HOST:PORT, that images are fetched from. Default: any with a public address."
    )
    allowed_local_media_path: str | None = option(None, "A folder whose images a request may name. Default: none.")
    max_image_bytes: Count = option(20 * 2**20, "The size of the largest image file.")
    max_image_pixels: Annotated[int, Meta(ge=1, le=80_000_000)] = option(
        2**25, "The most pixels in an image, before it is resized."
    )
    image_fetch_timeout: Seconds = option(10.0, "Seconds that an image's download may take, with its redirects.")
    mm_process_config: str = option(
        "{}", 'Settings that replace those of preprocessor_config.json, as {"image": {...}}.', is_json=True
    )
    limit_mm_data_per_request: str = option("{}", 'The most images in a prompt, as {"image": 4}.', is_json=True)

    def __post_init__(self) -> None:
        check_media_options(self.allowed_media_hosts, self.mm_process_config, self.limit_mm_data_per_request)


@dataclass(frozen=True)
class HttpOptions:
    host: str = option("127.0.0.1", "The address to listen on.")
    port: Port = option(30000, "The HTTP port. 0 takes any free port.")
    api_key: str | None = option(None, "The bearer key that clients must send.", secret=True)
    api_key_file: str | None = option(None, "A file with such keys, one a line. It is read again as it changes.")
    admin_api_key: str | None = option(None, "The bearer key for control routes, instead of the API key.", secret=True)
    admin_api_key_file: str | None = option(None, "The same kind of file, for admin keys.")
    ssl_certfile: str | None = option(None, "Serve HTTPS with this PEM certificate chain, read again as it changes.")
    ssl_keyfile: str | None = option(None, "Its private key, unless that is in the same file.")
    drain_timeout: Seconds = option(600.0, "Seconds that open requests get to finish after SIGTERM.")
    shutdown_delay: Seconds | None = option(
        None, "Seconds for which it still takes requests after SIGTERM, while it asks clients to connect anew."
    )
    sse_keep_alive_interval: Seconds | None = option(
        None,
        "Seconds of silence after which a stream gets an SSE comment, so that gateways keep it open. Default: never.",
    )


@dataclass(frozen=True)
class HealthOptions:
    watchdog_timeout: Seconds = option(
        300.0, "The most seconds that any step may take. Then /health fails, and routers take their requests elsewhere."
    )


@dataclass(frozen=True)
class LogOptions:
    log_level: Literal["debug", "info", "warning", "error", "critical"] = option(
        "info", "The least level that is logged."
    )
    log_format: Literal["text", "json"] = option(
        "text", "With `json`, each line of the log is an object.", aliases=("log_requests_format",)
    )


@dataclass(frozen=True)
class RoutingOptions:
    cluster_secret_file: str | None = option(None, "A file with the secret that the workers have.")
    worker_wait_timeout: Seconds = option(120.0, "Seconds that a request waits while no worker can take it.")
    policy: RoutingPolicy = option(
        "cache-aware", "Which worker gets a request. `cache-aware` weighs the prefixes that each has against its load."
    )
    min_remote_prefill_tokens: Index = option(
        64, "A decode worker that lacks fewer of a prompt's tokens than this computes them by itself."
    )
