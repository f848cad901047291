"""SGLang's launch flags, from its versions 0.5.2 to 0.5.23, and what becomes of each one here.

A flag that gains an option in `groups.py` moves to `IMPLEMENTED`. No name is ever added to these tables or taken from
them, because abbreviations are resolved among them alone: so a new flag of ours cannot break anybody's script.

In the tables `a` is a switch, `a=` takes a value, `a...` takes several, and `a=x|y` changes nothing as `x` or `y`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

Treatment = Literal["always_on", "ignored", "refused"]

IMPLEMENTED = """
    enable-trace otlp-traces-endpoint log-requests-format
    enable-hierarchical-cache hicache-ratio hicache-size hicache-write-policy hicache-storage-backend
    hicache-storage-prefetch-policy hicache-storage-backend-extra-config
    enable-double-sparsity ds-channel-config-path ds-heavy-channel-num ds-heavy-token-num ds-heavy-channel-type
    ds-sparse-decode-threshold
    speculative-algorithm speculative-draft-model-path speculative-draft-model speculative-draft-model-revision
    speculative-num-steps speculative-eagle-topk speculative-num-draft-tokens speculative-token-map enable-nan-detection
    swa-full-tokens-ratio disable-hybrid-swa-memory is-embedding
    mm-process-config limit-mm-data-per-request
    model-path model tokenizer-path revision download-dir load-format dtype context-length json-model-override-args
    device base-gpu-id mem-fraction-static max-total-tokens page-size attention-backend prefill-attention-backend
    decode-attention-backend disable-cuda-graph disable-decode-cuda-graph cuda-graph-max-bs cuda-graph-max-bs-decode
    cuda-graph-bs cuda-graph-bs-decode max-running-requests max-queued-requests chunked-prefill-size schedule-policy
    disable-radix-cache disable-overlap-schedule decode-log-interval disaggregation-mode disaggregation-bootstrap-port
    served-model-name skip-tokenizer-init chat-template random-seed sampling-defaults host port api-key admin-api-key
    watchdog-timeout log-level log-requests log-requests-level crash-dump-folder bucket-time-to-first-token
    bucket-inter-token-latency bucket-e2e-request-latency prompt-tokens-buckets generation-tokens-buckets
    stream-interval stream-output incremental-streaming-output allow-auto-truncate preferred-sampling-params
    reasoning-parser tool-call-parser grammar-backend enable-custom-logit-processor weight-version config
    constrained-json-whitespace-pattern constrained-json-disable-any-whitespace disaggregation-transfer-backend
    ssl-certfile ssl-keyfile quantization torchao-config kv-cache-dtype cpu-offload-gb enable-memory-saver
    enable-lora lora-paths max-lora-rank lora-target-modules max-loras-per-batch max-loaded-loras
    tp-size tensor-parallel-size pp-size pipeline-parallel-size dp-size data-parallel-size ep-size ep
    expert-parallel-size enable-dp-attention enable-two-batch-overlap tbo-token-distribution-threshold
    load-balance-method gpu-id-step nnodes node-rank dist-init-addr nccl-init-addr dist-timeout
"""

ALWAYS_ON = """
    enable-metrics enable-metrics-for-all-schedulers collect-tokens-histogram enable-cache-report enable-mixed-chunk
    enable-priority-scheduling disable-priority-preemption enable-return-hidden-states sleep-on-idle skip-server-warmup
    disaggregation-decode-enable-radix-cache prefill-round-robin-balance disable-outlines-disk-cache
    enable-ssl-refresh enable-weights-cpu-backup enable-multimodal enable-prefix-mm-cache disable-fast-image-processor
    speculative-adaptive enable-dp-lm-head
"""

IGNORED = {
    "no code that comes with a model is ever run": "trust-remote-code",
    "it tunes SGLang's scheduler": """
        max-prefill-tokens= prefill-max-requests= schedule-conservativeness= enable-dynamic-chunking retraction-policy=
        priority-scheduling-preemption-threshold= num-continuous-decode-steps= scheduler-recv-interval=
        radix-eviction-policy= radix-cache-backend= disable-chunked-prefix-cache prefill-only-disable-kv-cache
        enable-page-major-kv-layout enable-unified-memory strip-thinking-cache enable-streaming-session
        enable-session-radix-cache enable-prefill-delayer prefill-delayer-max-delay-passes=
        prefill-delayer-token-usage-low-watermark= prefill-delayer-forward-passes-buckets...
        prefill-delayer-wait-seconds-buckets... prefill-delayer-queue-min-ratio= prefill-delayer-max-delay-ms=
        min-free-slots-delay= enable-pdmux pdmux-config-path= sm-group-num=
    """,
    "it tunes SGLang's kernels and graphs": """
        sampling-backend= enable-torch-compile enable-torch-compile-debug-mode torch-compile-max-bs= enable-tf32-matmul
        bf16-gemm-backend= disable-flashinfer-autotune flashinfer-autotune-skip-ops... triton-attention-reduce-in-fp32
        triton-attention-num-kv-splits= triton-attention-split-tile-size= enable-fused-qk-norm-rope cuda-graph-config=
        cuda-graph-backend-decode= cuda-graph-backend-prefill= cuda-graph-max-bs-prefill= cuda-graph-bs-prefill...
        cuda-graph-tc-compiler= disable-prefill-cuda-graph disable-cuda-graph-padding enable-cudagraph-gc
        enable-breakable-cuda-graph disable-piecewise-cuda-graph enforce-piecewise-cuda-graph
        piecewise-cuda-graph-tokens... piecewise-cuda-graph-compiler= piecewise-cuda-graph-max-tokens=
    """,
    "it tunes SGLang's processes and loaders": """
        tokenizer-worker-num= detokenizer-worker-num= batch-notify-size= enable-dynamic-batch-tokenizer
        dynamic-batch-tokenizer-batch-size= dynamic-batch-tokenizer-batch-timeout= enable-tokenizer-batch-encode
        disable-tokenizer-batch-decode warmups= soft-watchdog-timeout= numa-node... gc-threshold... use-ray
        file-storage-path= model-loader-extra-config= weight-loader-disable-mmap weight-loader-prefetch-checkpoints
        weight-loader-prefetch-num-threads= weight-loader-drop-cache-after-load weight-cache-mode= weight-cache-socket=
        weight-cache-timeout= engine-info-bootstrap-port=
    """,
    "set UCX_NET_DEVICES for NIXL, or MC_TE_FILTERS for Mooncake": "disaggregation-ib-device= mooncake-ib-device=",
    "handoffs tune themselves": """
        num-reserved-decode-tokens=
        disaggregation-decode-extra-slots= disaggregation-decode-polling-interval= optimistic-prefill-attempts=
        disaggregation-decode-tp= disaggregation-decode-dp= disaggregation-prefill-pp=
    """,
    "it adjusts SGLang's own diagnostics": """
        show-time-cost log-level-http= uvicorn-access-log-exclude-prefixes...
        enable-request-time-stats-logging gc-warning-threshold-secs= enable-mfu-metrics load-snapshot-publish-interval=
        enable-profile-cuda-graph debug-cuda-graph enable-layerwise-nvtx-marker kv-canary= kv-canary-real-data=
        kv-canary-sweep-interval= debug-tensor-dump-output-folder= debug-tensor-dump-layers... msprobe-dump-config=
    """,
    "it tunes SGLang's own ways of working on several GPUs": """
        nccl-port= enable-p2p-check pre-warm-nccl pp-max-micro-batch-size= max-micro-batch-size= pp-async-batch-depth=
        enable-dp-attention-local-control-broadcast enable-attn-tp-input-scattered disable-attn-tp-gather
        dcp-comm-backend= dcp-replicate-q-proj enable-prefill-cp enable-prefill-context-parallel cp-strategy=
        prefill-cp-mode= enable-cp-decode-attn-tp enable-nccl-nvls enable-symm-mem enable-torch-symm-mem enable-mscclpp
        disable-custom-all-reduce enable-quant-communications enable-flashinfer-allreduce-fusion
        enforce-disable-flashinfer-allreduce-fusion flashinfer-allreduce-fusion-backend= enable-aiter-allreduce-fusion
        enable-single-batch-overlap
    """,
    "experts have one kernel here, and --ep-size alone decides where they are": """
        moe-a2a-backend= moe-runner-backend= moe-dense-tp-size= flashinfer-mxfp4-moe-precision= deepep-mode=
        deepep-config= deepep-dispatcher-output-dtype= fuseep-mode= ep-num-redundant-experts= ep-dispatch-algorithm=
        init-expert-location= enable-eplb eplb-algorithm= eplb-rebalance-num-iterations= enable-waterfill
        eplb-rebalance-layers-per-chunk= eplb-min-rebalancing-utilization-threshold= expert-distribution-recorder-mode=
        expert-distribution-recorder-buffer-size= enable-expert-distribution-metrics elastic-ep-backend= max-ep-size=
        enable-elastic-expert-backup elastic-ep-join-mode= elastic-ep-join-rank-offset= elastic-ep-initial-size=
        elastic-ep-scale-timeout= elastic-ep-rejoin disable-flashinfer-cutlass-moe-fp4-allgather kt-weight-path=
        disable-shared-experts-fusion enforce-shared-experts-fusion enable-fused-moe-sum-all-reduce kt-method=
        kt-cpuinfer= kt-threadpool-count= kt-num-gpu-experts= kt-max-deferred-experts-per-token=
    """,
    "it is an older form of --swa-full-tokens-ratio": "hybrid-kvcache-ratio=",
    "a model runs through transformers if it is in none of our families, and only then": "model-impl=auto|sglang",
    "latent attention has one kernel here": "flashinfer-mla-disable-ragged",
    "it tunes a kind of attention that no supported model has": """
        dsa-prefill-backend= dsa-decode-backend= dsa-paged-mqa-logits-backend= dsa-topk-backend= dsa-prefill-cp-mode=
        nsa-prefill-backend= nsa-decode-backend= nsa-prefill-cp-mode= enable-dsa-cache-layer-split
        enable-dsa-prefill-context-parallel enable-nsa-prefill-context-parallel enable-deepseek-v4-fp4-indexer
        mamba-backend= max-mamba-cache-size= mamba-ssm-dtype= mamba-max-states-per-path= mamba-cache-philox-rounds=
        enable-mamba-cache-stochastic-rounding mamba-full-memory-ratio= mamba-radix-cache-strategy=
        mamba-scheduler-strategy= mamba-track-interval= enable-int8-mamba-checkpoint int8-mamba-ckpt-size=
        linear-attn-backend= linear-attn-decode-backend= linear-attn-prefill-backend= linear-attn-verify-backend=
        enable-linear-replayssm linear-replayssm-cache-len= enable-linear-replayssm-spec enable-gdn-replayssm-spec
        enable-scattered-sconv
    """,
    "it tunes SGLang's handling of media": """
        mm-attention-backend= enable-broadcast-mm-inputs-process mm-enable-dp-encoder
        mm-processor-worker-num= mm-io-worker-num= enable-mm-global-cache
        mm-feature-transport= keep-mm-feature-on-device asr-max-buffer-seconds=
        asr-max-concurrent-sessions= enable-precise-embedding-interpolation encoder-transfer-backend=
        encoder-bootstrap-port= enable-adaptive-dispatch-to-encoder
    """,
    "it tunes SGLang's own ways of speculating": """
        speculative-draft-load-format= speculative-attention-mode=
        speculative-adaptive-config= speculative-use-rejection-sampling speculative-draft-attention-backend=
        speculative-draft-window-size= speculative-draft-model-quantization= speculative-moe-runner-backend=
        speculative-moe-a2a-backend= speculative-skip-dp-mlp-sync speculative-dflash-block-size=
        speculative-dflash-draft-window-size= speculative-dspark-block-size= speculative-dspark-sps-table-path=
        speculative-dspark-confidence-sts-path= speculative-dspark-align-verify-tokens-to-graph-tier
        speculative-ngram-min-bfs-breadth= speculative-ngram-max-bfs-breadth= speculative-ngram-match-type=
        speculative-ngram-max-trie-depth= speculative-ngram-capacity= speculative-ngram-external-corpus-path=
        speculative-ngram-external-sam-budget= speculative-ngram-external-corpus-max-tokens= enable-multi-layer-eagle
        enable-draft-weights-cpu-backup decoupled-spec-bind-endpoint= decoupled-spec-connect-endpoints...
        decoupled-spec-rank= spec-trace-dir= decrypted-draft-config-file=
    """,
    "adapters have one kernel, are checked strictly, and the least recently used one is evicted": """
        lora-eviction-policy=lru lora-backend=
        max-lora-chunk-size= enable-lora-overlap-loading experts-shared-outer-loras lora-use-virtual-experts
        lora-strict-loading lora-drain-wait-threshold=
    """,
    "it tunes a way of offloading that is not supported": """
        lmcache-config-file= flexkv-config-file= offload-num-in-group= offload-prefetch-step= offload-mode=
    """,
    "the host tier has one layout, page first, and one way to copy": "hicache-io-backend= hicache-mem-layout=",
    "it only tunes a feature that is not supported": """
        fp8-gemm-backend= fp4-gemm-backend= hisparse-config= hierarchical-sparse-attention-extra-config=
        dllm-algorithm-config= dllm-fdfo trace-modules= forward-pass-metrics-worker-id=
        forward-pass-metrics-ipc-name= export-metrics-to-file-dir= tokenizer-metrics-custom-labels-header=
        sidecar-args= smg-http-sidecar-port= grpc-http-sidecar-port= remote-instance-weight-loader-backend=
    """,
}

REFUSED = {
    "other ways to divide a model than --tp-size, --pp-size, --dp-size and --ep-size": """
        attn-dp-size=1 attn-cp-size=1 attention-context-parallel-size=1 dcp-size=1 decode-context-parallel-size=1
        moe-dp-size=1 moe-data-parallel-size=1 dwdp-size=1
    """,
    "calibration, and scales from a file of their own": """
        quantization-param-path= modelopt-quant=
        modelopt-checkpoint-restore-path= modelopt-checkpoint-save-path= modelopt-export-path= quantize-and-serve
        rl-quant-profile=
    """,
    "speculation that changes the text, or runs on workers of its own": """
        speculative-accept-threshold-single=1 speculative-accept-threshold-acc=1 decoupled-spec-role=null
    """,
    "encoders on workers of their own": "encoder-only language-only encoder-urls... encoder-register-urls...",
    "other KV caches than that of --enable-hierarchical-cache": """
        enable-lmcache enable-flexkv disaggregation-decode-enable-offload-kvcache
    """,
    "other ways to offload than --cpu-offload-gb": "offload-group-size=-1",
    "other arithmetic": """
        enable-deterministic-inference rl-on-policy-target= enable-fp32-lm-head enable-hisparse
        enable-mis dllm-algorithm= debug-tensor-dump-input-file= forward-hooks=
    """,
    "other implementations of configs and tokenizers": """
        model-config-parser=auto tokenizer-mode=auto tokenizer-backend=huggingface
    """,
    "other ways to load weights": """
        custom-weight-loader... model-checksum= delete-ckpt-after-loading decrypted-config-file= modelexpress-config=
        checkpoint-engine-wait-weights-before-ready remote-instance-weight-loader-seed-instance-ip=
        remote-instance-weight-loader-seed-instance-service-port=
        remote-instance-weight-loader-send-weights-group-ports=
        remote-instance-weight-loader-start-seed-via-transfer-engine
    """,
    "other rules for priorities": """
        schedule-low-priority-values-first default-priority-value=0 abort-on-priority-when-disabled
    """,
    "other rules for prompts and replies": """
        hf-chat-template-name=default completion-template= default-chat-template-kwargs= enable-strict-thinking
        tool-server= stream-response-default-include-usage return-hidden-states-mode= enable-return-routed-experts
        enable-return-indexer-topk
    """,
    "client certificates and encrypted keys": "ssl-ca-certs= ssl-keyfile-password=",
    "listeners other than HTTP/1.1": "enable-http2 grpc-mode smg-grpc-mode grpc-port= sidecar= fastapi-root-path=",
    "further kinds of telemetry": """
        kv-events-config= enable-forward-pass-metrics export-metrics-to-file extra-metric-labels=
        tokenizer-metrics-allowed-custom-labels... log-requests-target...
    """,
}

# Prefixes that scripts use although the flags of a newer SGLang, or both generations together, make them ambiguous.
ABBREVIATIONS = {
    "tp": "tp-size",
    "pp": "pp-size",
    "dp": "dp-size",
    "quant": "quantization",
    "tokenizer": "tokenizer-path",
    "attention": "attention-backend",
    "kv-cache": "kv-cache-dtype",
    "cuda-graph-max": "cuda-graph-max-bs",
    "disable-overlap": "disable-overlap-schedule",
    "speculative-algo": "speculative-algorithm",
    "speculative-draft": "speculative-draft-model-path",
}

# Each stands for our fastest kernel for the model and the device.
ATTENTION_BACKENDS = (
    *("fa4", "flex_attention", "trtllm_mha", "trtllm_mla", "flashmla", "cutlass_mla"),
    *("aiter", "wave", "intel_amx", "intel_xpu", "ascend"),
)
TRANSFER_BACKENDS = ("ascend", "mori", "fake")


@dataclass(frozen=True)
class ForeignFlag:
    """A flag of SGLang's that is no option of ours."""

    name: str
    treatment: Treatment
    reason: str  # why it is ignored, or what is not supported
    takes: Literal["nothing", "value", "values"]
    neutral_values: tuple[str, ...] = ()

    def is_neutral(self, value: object) -> bool:
        """Whether this value asks for nothing."""
        if value is None or value is False or value in ("", ()):
            return True
        return str(value) in self.neutral_values or str(value).removesuffix(".0") in self.neutral_values


def _read_table(words: str, treatment: Treatment, reason: str) -> Iterator[ForeignFlag]:
    for word in words.replace("-", "_").replace("=_", "=-").split():
        name, equals, neutral = word.partition("=")
        if name.endswith("..."):
            yield ForeignFlag(name.removesuffix("..."), treatment, reason, "values")
        else:
            neutral_values = tuple(neutral.split("|")) if neutral else ()
            yield ForeignFlag(name, treatment, reason, "value" if equals else "nothing", neutral_values)


FOREIGN_FLAGS = {
    flag.name: flag
    for table in (
        _read_table(ALWAYS_ON, "always_on", ""),
        *(_read_table(words, "ignored", reason) for reason, words in IGNORED.items()),
        *(_read_table(words, "refused", reason) for reason, words in REFUSED.items()),
    )
    for flag in table
}
SGLANG_NAMES = frozenset({*IMPLEMENTED.split(), *(name.replace("_", "-") for name in FOREIGN_FLAGS)})


def completions(prefix: str) -> list[str]:
    """The flags of SGLang's that `prefix` may stand for. Both are without their leading dashes."""
    if prefix in ABBREVIATIONS:
        return [ABBREVIATIONS[prefix]]
    return sorted(name for name in SGLANG_NAMES if name.startswith(prefix))
