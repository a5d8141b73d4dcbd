"""What a kernel does, and in which precision, as far as its name tells."""

import re
from functools import cache
from typing import NamedTuple

from dsw_agent.report.names import without_parameters

PRODUCTS = ("matmul", "convolution", "attention")  # the classes that tensor cores can run
WIDE = ("fp32", "tf32")


def _table(**patterns: str) -> dict[str, re.Pattern[str]]:
    return {name: re.compile(pattern, re.IGNORECASE) for name, pattern in patterns.items()}


# The first match counts: a convolution can be an "implicit_gemm", and an all-reduce is no
# reduction. A compiler names a fused kernel after all that is in it, so those come early.
_CLASSES = _table(
    elementwise=r"^triton_poi|^triton__?\d|^loop_\w*fusion|^wrapped_",
    reduction=r"^triton_(red|per)|^input_\w*reduce\w*fusion",
    communication=r"nccl|cross_device_reduce|(?<!sm)all_?(reduce|gather)|reduce_?scatter"
    r"|all_?to_?all|deep_ep|dpsk::ep::|nvshmem|userbuffers",
    optimizer=r"multi_tensor_apply|^triton_for|fused_?(adam|sgd|lamb)|adamw?_?(cuda_)?kernel"
    r"|kOptimizer\d",
    layout=r"nchwToNhwc|nhwcToNchw",
    attention=r"flash|fmha|sdpa|attention|attn|\bmha_",
    convolution=r"conv(?!ert)|[sh]\d*cudnn|fprop|[dw]grad|winograd|implicit_gemm|fft2d",
    matmul=r"gemm|gemv|nvjet|marlin|matmul|mul_mat|fused_moe|splitKreduce|^triton_(tem|mm|bmm)",
)
_SIMPLE_CLASSES = _table(
    elementwise=r"elementwise",
    reduction=r"reduce|softmax|norm|\bbn_|RowwiseMoments|GammaBeta",
)
_PRECISIONS = _table(
    fp4=r"e2m1|fp4",
    fp8=r"e4m3|e5m2|fp8|nvjet_(sm\d+_)?[qr]",
    int8=r"int8|i8i8|imma|i8816|i16832",
    bf16=r"bf16|bfloat16|nvjet_(sm\d+_)?t",
    tf32=r"tf32|tfloat32|fmha_cutlass[FB]_f32|nvjet_(sm\d+_)?sss",
    fp16=r"fp?16|half|h884|h1688|16816|hgemm|hmma|hcudnn|marlin|nvjet",
    fp64=r"[dz]gemm|d884|fp?64|double",
    fp32=r"sgemm|scudnn|simt|ffma|f32|s1688|\bfloat\b|winograd",
)
# NVIDIA's libraries, and the well-known ones for attention and serving.
_LIBRARY = re.compile(
    r"cutlass|cublas|cudnn|xmma|nvjet|^(void )?(maxwell|volta|turing|ampere|hopper|sm\d+|trt)_"
    r"|_engine|implicit_convolve|[dw]grad|fprop|winograd|fft2d|_c1_k1|grouped_direct|magma"
    r"|gemv(2[NT]|x|NSP)|gemmSN|gemmk1|splitKreduce|at::native|triton_|gemm_fusion|tensorrt"
    r"|marlin|flash|fmha|sdpa|dpsk|deep_gemm|vllm|sgl|transformer_engine|mul_mat|fused_moe"
    r"|paged|unified_attention|^_attn_",
    re.IGNORECASE,
)


class KernelClass(NamedTuple):
    name: str
    precision: str | None = None  # of products alone


@cache
def classify(kernel: str) -> KernelClass:
    # Parameters mislead: a 16-bit product takes its scale as a float.
    text = without_parameters(kernel)
    # PyTorch's generic kernels carry the operator's name, such as `masked_attention_fill`.
    tables = (_SIMPLE_CLASSES,) if is_unfused(kernel) else (_CLASSES, _SIMPLE_CLASSES)
    name = next((n for table in tables for n, p in table.items() if p.search(text)), "other")
    if name not in PRODUCTS:
        return KernelClass(name)
    precision = next((n for n, pattern in _PRECISIONS.items() if pattern.search(text)), None)
    if precision == "fp32" and "s1688" in text:
        precision = "tf32"
    return KernelClass(name, precision)


def is_communication(kernel: str) -> bool:
    return classify(kernel).name == "communication"


def is_unfused(kernel: str) -> bool:
    """One elementwise operator of eager PyTorch."""
    return "elementwise_kernel" in kernel


def is_library_product(kernel: str) -> bool:
    return classify(kernel).name in PRODUCTS and _LIBRARY.search(kernel) is not None


def family(kernel: str) -> str:
    """The same for all variants of a kernel, among which a library picks by the input's shape."""
    name = classify(kernel).name
    if name in PRODUCTS:
        return name
    return re.sub(r"\d+|vectorized_|unrolled_", "", without_parameters(kernel))
