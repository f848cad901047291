"""Chooses the device, and the kernels to run on it."""

import contextlib
import ctypes
import importlib.util
import logging
import threading

import torch

from splitserve.errors import StartupError
from splitserve.layers.attention import has_plain_attention
from splitserve.models.decoder import Decoder
from splitserve.options import RunnerOptions
from splitserve.progress import stage
from splitserve_kernels.cpu.library import BuildError
from splitserve_kernels.suite import Kernels, cpu_suite, torch_suite, triton_suite

logger = logging.getLogger(__name__)

MIN_TRITON_CAPABILITY = (8, 0)
MIN_CUDNN_CAPABILITY = (9, 0)  # before Hopper, cuDNN is not known to be the faster
MAX_CUDNN_HEAD_DIM = 128
MIN_FLASHINFER_CAPABILITY = (9, 0)
FLASHINFER_HEAD_DIMS = (64, 128, 256)
FLASHINFER_PAGE_SIZES = (16, 32, 64, 128)


def wake_gpu(options: RunnerOptions) -> None:
    """Starts the driver and the GPU's context in the background, where torch would do so holding the GIL."""

    def create_context() -> None:
        with contextlib.suppress(OSError):  # whatever fails here fails again in `select_device`, which says why
            driver, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
            if driver.cuInit(0) == 0 and driver.cuDeviceGet(ctypes.byref(device), options.base_gpu_id) == 0:
                driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)

    if torch.version.cuda and options.device in ("auto", "cuda"):
        threading.Thread(target=create_context, name="wake-gpu", daemon=True).start()


def select_device(options: RunnerOptions) -> torch.device:
    kind = options.device
    if kind == "auto":
        kind = "cuda" if torch.cuda.is_available() else "cpu"
    if kind == "cpu":
        return torch.device(kind)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != kind:
        usable = "cpu" if accelerator is None else f"{accelerator.type} and cpu"
        raise StartupError(f"--device {kind}: torch {torch.__version__} finds no such device here, only {usable}")
    if options.base_gpu_id >= torch.accelerator.device_count():
        raise StartupError(
            f"--base-gpu-id and the number of ranks ask for GPU {options.base_gpu_id}, "
            f"and there are {torch.accelerator.device_count()} GPUs"
        )
    device = torch.device(kind, options.base_gpu_id)
    torch.accelerator.set_device_index(device)
    torch.set_num_threads(1)  # the host's tensors are tiny, and idle OpenMP threads would spin on the frontend's cores
    return device


def select_kernels(
    options: RunnerOptions, device: torch.device, model: Decoder, draft: Decoder | None = None
) -> Kernels:
    dtype, head_dim, is_plain = model.embed_tokens.weight.dtype, model.shape.head_dim, has_plain_attention(model)
    if draft is not None:
        is_plain = is_plain and has_plain_attention(draft) and draft.shape.head_dim in (head_dim, 64, 128)
    prefill: str | None = options.prefill_attention_backend or options.attention_backend
    decode: str | None = options.decode_attention_backend or options.attention_backend
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    if not is_plain and (unfit := {prefill, decode} & {"cudnn", "flashinfer", "fa3"}):
        logger.warning("The attention backend %s cannot serve this model, so the default is used", min(map(str, unfit)))
        prefill, decode = (None if backend in unfit else backend for backend in (prefill, decode))
    if {prefill, decode} & {"flashinfer", "fa3"}:
        chosen = "flashinfer" if _has_flashinfer(capability, dtype, head_dim, options) else None
        prefill, decode = (chosen if backend in ("flashinfer", "fa3") else backend for backend in (prefill, decode))
    if capability < MIN_TRITON_CAPABILITY:
        for backend in {prefill, decode} - {None, "torch_native"}:
            raise StartupError(f"the attention backend {backend} needs an Ampere GPU or a later one; use torch_native")
        if device.type == "cpu" and dtype == torch.bfloat16:
            try:
                with stage("Compiling the CPU's kernels"):
                    return cpu_suite(
                        attends_by_torch=decode == "torch_native" or options.kv_cache_dtype != "auto" or not is_plain
                    )
            except BuildError as error:
                logger.warning("Decoding will be slower, because gcc could not build the CPU's kernels: %s", error)
        return torch_suite()

    suits_cudnn = is_plain and dtype.itemsize == 2 and head_dim <= MAX_CUDNN_HEAD_DIM and head_dim % 8 == 0
    if prefill == "cudnn" and not suits_cudnn:
        raise StartupError(
            f"the attention backend cudnn needs 16-bit floats and heads of up to {MAX_CUDNN_HEAD_DIM} channels, "
            f"not {dtype} and {head_dim}; use triton"
        )
    prefers_cudnn = suits_cudnn and capability >= MIN_CUDNN_CAPABILITY and torch.backends.cudnn.is_available()
    return triton_suite(
        prefill_backend=prefill or ("cudnn" if prefers_cudnn else "triton"),
        decode_backend="triton" if decode in (None, "cudnn") else decode,  # cuDNN has no paged decode here
    )


def _has_flashinfer(capability: tuple[int, int], dtype: torch.dtype, head_dim: int, options: RunnerOptions) -> bool:
    """SGLang's scripts often name it, and it changes no result. So where it cannot run, the default does."""
    if capability < MIN_FLASHINFER_CAPABILITY:
        lack = "a Hopper GPU or a later one"
    elif options.kv_cache_dtype != "auto":
        lack = "--kv-cache-dtype auto"
    elif importlib.util.find_spec("flashinfer") is None:
        lack = "pip install 'splitserve[flashinfer]'"
    elif dtype.itemsize != 2 or head_dim not in FLASHINFER_HEAD_DIMS or options.page_size not in FLASHINFER_PAGE_SIZES:
        lack = f"16-bit floats, heads of {FLASHINFER_HEAD_DIMS} channels and a --page-size of {FLASHINFER_PAGE_SIZES}"
    else:
        return True
    logger.warning("The attention backend flashinfer needs %s, so the default is used", lack)
    return False
