"""Settles how a model is quantized, from its config.json and the user's options, before any weight is fetched."""

from dataclasses import dataclass
from typing import Any

from splitserve.errors import StartupError
from splitserve.options import ModelOptions

# Per `quant_method` of a checkpoint, the values of --quantization that agree with it.
METHODS = {
    "fp8": ("fp8", "w8a8_fp8"),
    "fbgemm_fp8": ("fp8", "w8a8_fp8"),
    "compressed-tensors": ("compressed-tensors", "fp8", "w8a8_fp8", "w8a8_int8"),
    "awq": ("awq", "awq_marlin"),
    "gptq": ("gptq", "gptq_marlin"),
    "gguf": ("gguf",),
}
COMPRESSED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
# What --quantization does to a checkpoint that is not quantized.
RECIPES = {"fp8": "fp8dq-per_row", "w8a8_fp8": "fp8dq-per_row"}


@dataclass(frozen=True)
class StoredFormat:
    """What a quantized checkpoint's tensors do not tell about themselves."""

    method: str
    block: tuple[int, int] = (1, 0)  # the rows and channels that share a scale; 0 is left to the scales' shape
    zero_shift: int = 0  # what the file has taken off each zero point
    rounds_inputs: bool = False


@dataclass(frozen=True)
class Recipe:
    """Quantizes while loading. `name` is as in --torchao-config."""

    name: str


Quantization = StoredFormat | Recipe | None


def settle_quantization(settings: Any, options: ModelOptions) -> Quantization:
    """`settings` is the `quantization_config` of config.json."""
    asked = None if options.quantization == "unquant" else options.quantization
    if not settings:
        if asked is not None and asked not in RECIPES:
            raise StartupError(
                f"--quantization {asked} needs a checkpoint in that format, and this one is not quantized; "
                "to quantize while loading, use --quantization fp8 or --torchao-config"
            )
        name = RECIPES[asked] if asked else options.torchao_config
        return Recipe(name) if name else None
    try:
        stored = _stored_format(settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(f"the quantization_config of config.json is not valid: {error!r}") from None
    if options.torchao_config or (asked is not None and asked not in METHODS[stored.method]):
        flag = "--torchao-config" if options.torchao_config else f"--quantization {asked}"
        raise StartupError(f"the checkpoint is already quantized, as {stored.method}; leave {flag} out")
    if options.load_format == "dummy":
        raise StartupError(
            f"--load-format dummy cannot make up {stored.method} weights; "
            "use the unquantized model with --quantization fp8 or --torchao-config"
        )
    return stored


def _stored_format(settings: dict[str, Any]) -> StoredFormat:
    method = str(settings["quant_method"]).lower()
    _require("quant_method", method, tuple(METHODS))
    if method == "compressed-tensors":
        return _compressed_format(settings)
    if method == "awq":
        _require("AWQ version", str(settings.get("version", settings.get("format", "gemm"))).lower(), ("gemm",))
        _require("AWQ bits", settings.get("bits", 4), (4,))
        return StoredFormat(method, _group(settings.get("group_size", 128)))
    if method == "gptq":
        layout = "marlin" if settings.get("is_marlin_format") else settings.get("checkpoint_format", "gptq")
        _require("GPTQ checkpoint_format", layout, ("gptq", "gptq_v2"))
        _require("GPTQ bits", settings["bits"], (2, 4, 8))
        return StoredFormat(method, _group(settings.get("group_size", 128)), zero_shift=int(layout == "gptq"))
    return StoredFormat(method, _block(settings.get("weight_block_size")), rounds_inputs=True)


def _compressed_format(settings: dict[str, Any]) -> StoredFormat:
    if settings.get("transform_config"):
        raise StartupError("checkpoints that rotate their activations (transform_config) are not supported")
    _require("sparsity format", (settings.get("sparsity_config") or {}).get("format", "dense"), ("dense",))
    schemes = [scheme for scheme in (settings.get("config_groups") or {}).values() if scheme.get("weights")]
    blocks = set()
    for scheme in schemes:
        weights = scheme["weights"]
        _require("compressed-tensors format", scheme.get("format") or settings["format"], COMPRESSED_FORMATS)
        _require("weight type", f"{weights['type']}{weights['num_bits']}", ("float8", "int8", "int4"))
        is_blocked = weights.get("block_structure")
        blocks.add(_block(weights["block_structure"]) if is_blocked else _group(weights.get("group_size")))
    rounds_inputs = all(scheme.get("input_activations") for scheme in schemes)
    return StoredFormat("compressed-tensors", max(blocks, default=(1, 0)), rounds_inputs=rounds_inputs)


def _group(size: Any) -> tuple[int, int]:
    return 1, max(int(size or 0), 0)


def _block(sizes: Any) -> tuple[int, int]:
    num_rows, num_inputs = sizes or (1, 0)
    return max(int(num_rows), 1), max(int(num_inputs), 0)


def _require(subject: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        these = ", ".join(map(str, supported))
        raise StartupError(f"the checkpoint is quantized with the {subject} {value!r}; supported are: {these}")
