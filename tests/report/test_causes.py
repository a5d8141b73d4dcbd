"""Each cause, in a job that has it and nothing else, from either profiler."""

import pytest

from dsw_agent.report.kernel_classes import classify
from report.exports import EPOCH
from report.jobs import ADAM, ADD, ALL_REDUCE, BF16, DOWN, FP32, MIGRATE, MUL, UP, WITHIN, repeat
from report.reporting import by_name, causes, report_of

LAYOUT = "void cudnn::engines_precompiled::nchwToNhwcKernel<__half, __half, float>(Params)"
SCAN = "void selective_scan_fwd_kernel<Traits<(int)128, c10::Half>>(SSMParamsBase)"


def waits_for_input(job):
    job.cpu(10_000)


def launches_small_kernels(job):
    for _ in range(400):
        job.cpu(20)
        job.kernel(MUL, 3)


def reads_results(job):
    for _ in range(60):
        job.kernel(BF16, 20)
        job.item()
        job.cpu(150)


def allocates(job):
    job.kernel(MUL, 3)
    job.call("cudaFree", 3000)
    job.call("cudaMalloc", 6000)


def computes_on_the_cpu(job):
    job.kernel(MUL, 3)
    job.cpu(10_000)
    job.kernel(MUL, 3)


def many(name, count, us, **options):
    return lambda job: [job.kernel(name, us, **options) for _ in range(count)]


def copies(kind, **options):
    return lambda job: job.copy(kind, 8000, 10**8, **options)


# The fault, the range that holds it, its microseconds in a step, and words of the advice.
FAULTS = {
    "gpu_idle/input": (waits_for_input, "data", 10_000, "num_workers"),
    "gpu_idle/launches": (launches_small_kernels, "mask", 8800, "reduce-overhead"),
    "gpu_idle/sync": (reads_results, "route", 9300, ".item()"),
    "gpu_idle/allocator": (allocates, "resize", 9000, "expandable_segments"),
    "gpu_idle/cpu": (computes_on_the_cpu, "match", 10_000, "in the background"),
    "copies/pageable": (copies(UP, pageable=True), "send", 8000, "pin_memory=True"),
    "copies/not_overlapped": (copies(DOWN), "send", 8050, "second stream"),
    "copies/on_device": (copies(WITHIN), "clone", 8000, "in place"),
    "copies/unified": (copies(MIGRATE), "touch", 8000, "cudaMemPrefetchAsync"),
    "communication": (many(ALL_REDUCE, 2, 4000), "reduce", 8000, "send less"),
    "kernel/precision": (many(FP32, 4, 2000), "head", 8000, "16 bits or less already"),
    "kernel/elementwise": (many(MUL, 40, 200), "gelu", 8600, "torch.compile(model)"),
    "kernel/layout": (many(LAYOUT, 20, 400), "stem", 8000, "channels_last"),
    "kernel/small_grid": (many(SCAN, 2, 4000, blocks=8), "scan", 8000, "grid of 8"),
    "kernel/dominant": (many(SCAN, 2, 6000), "scan", 12_000, "ncu"),
}


def faulty(cause, **options):
    fault, name, _, _ = FAULTS[cause]

    def body(job, number):
        with job.range(f"step {number}"):
            with job.range(name):
                fault(job)
            job.train()

    return repeat(12, body, **options)


def only_message(job, tmp_path):
    (finding,) = report_of(job.nsys(tmp_path / "a.sqlite"))["findings"]
    return finding["message"]


@pytest.mark.parametrize(
    ("cause", "source"),
    [
        (cause, source)
        for cause in FAULTS
        for source in ("nsys", "nsys without ranges", "torch")
        if (cause, source) != ("copies/unified", "torch")  # its profiler records no migrations
    ],
)
def test_a_cause_is_named_with_its_place_its_time_and_a_fix(tmp_path, cause, source):
    job, (_, name, us, advice) = faulty(cause), FAULTS[cause]
    has_ranges = source != "nsys without ranges"
    path = job.nsys(tmp_path / "a.sqlite", ranges=has_ranges)
    report = report_of(job.torch(tmp_path / "a.json") if source == "torch" else path)
    assert causes(report) == [cause]
    (finding,) = report["findings"]
    assert finding["where"] == (name if has_ranges else None)
    assert finding["ns_per_step"] == pytest.approx(1000 * us, rel=0.04)
    assert finding["share"] == pytest.approx(1000 * us / report["steps"]["mean_ns"], rel=0.04)
    assert advice in finding["message"] or "dsw-agent attach" in finding["message"]


def test_a_healthy_job_is_told_so_though_its_cpu_waits_all_the_time(tmp_path):
    report = report_of(repeat(12, lambda job, _: job.train()).nsys(tmp_path / "a.sqlite"))
    assert report["findings"] == [] and "healthy" in report["no_findings"]
    assert report["cuda_api"][0]["name"] == "cudaStreamSynchronize"


def test_the_labels_of_a_step_add_up_to_it(tmp_path):
    def body(job, _):
        for fault, *_ in FAULTS.values():
            fault(job)
        job.train()

    path = repeat(6, body).nsys(tmp_path / "a.sqlite")
    report = report_of(path, against=path)
    time = sum(row["after_ns"] for row in report["comparison"]["time"])
    assert time == pytest.approx(report["steps"]["mean_ns"], abs=2)


@pytest.mark.parametrize(
    ("waits", "first"), [(True, "kernel/precision"), (False, "gpu_idle/input")]
)
def test_idle_time_comes_first_where_the_cpu_does_not_wait_for_the_gpu(tmp_path, waits, first):
    def body(job, number):
        with job.range("data"):
            job.cpu(6000 if waits else 24_000)
        job.copy(UP, 50, 1 << 20)
        job.forward(FP32)
        if waits:
            job.sync()

    found = causes(report_of(repeat(12, body).nsys(tmp_path / "a.sqlite")))
    assert found[0] == first and len(found) == 2


@pytest.mark.parametrize(
    ("gpu", "major", "advice"),
    [
        ("NVIDIA A100", 8, "torch.bfloat16"),
        ("Tesla V100", 7, "torch.float16"),
        ("Tesla P100", 6, None),
        ("NVIDIA GeForce GTX 1660", 7, None),
    ],
)
def test_the_advice_on_precision_fits_the_gpu(tmp_path, gpu, major, advice):
    job = repeat(12, lambda job, _: job.train("sgemm_128x128x8_NT_vec"), gpu=gpu, major=major)
    found = [
        f
        for f in report_of(job.nsys(tmp_path / "a.sqlite"))["findings"]
        if f["cause"] == "precision"
    ]
    assert [advice in each["message"] for each in found] == ([True] if advice else [])


def test_a_job_that_is_not_pytorch_gets_no_line_of_pytorch(tmp_path):
    message = only_message(repeat(30, lambda job, _: job.kernel(FP32, 1000)), tmp_path)
    assert "mixed precision" in message and "torch" not in message


def test_the_optimizer_is_named_if_the_elementwise_kernels_are_its(tmp_path):
    def body(job, _):
        job.train()
        with job.range("Optimizer.step#AdamW.step"):
            many(ADD, 40, 200)(job)

    assert "fused=True" in only_message(repeat(12, body), tmp_path)


@pytest.mark.parametrize(
    ("cause", "already", "never"),
    [
        ("gpu_idle/launches", lambda job: job.call("cudaGraphLaunch", 1), "reduce-overhead"),
        ("kernel/elementwise", many("triton_poi_fused_add_0", 1, 5), "torch.compile(model)"),
        ("gpu_idle/allocator", lambda job: job.call("cuMemMap", 1), "expandable_segments"),
        ("copies/unified", lambda job: job.call("cudaMemPrefetchAsync", 1), "PrefetchAsync"),
        ("gpu_idle/input", many("void dali::SliceKernel<float>(int)", 1, 5), "DataLoader"),
    ],
)
def test_what_the_job_does_already_is_not_advised(tmp_path, cause, already, never):
    def body(job, _):
        FAULTS[cause][0](job)
        job.copy(UP, 50, 1 << 20)
        already(job)
        job.train()

    report = report_of(repeat(12, body).nsys(tmp_path / "a.sqlite"))
    assert causes(report) == [cause] and never not in report["findings"][0]["message"]


def test_small_grids_that_run_side_by_side_are_no_finding(tmp_path):
    def body(job, _):
        start = job.gpu_free
        for stream in range(8):
            job.gpu_free = start
            job.kernel(SCAN, 5000, blocks=8, stream=20 + stream)
        job.train()

    assert causes(report_of(repeat(12, body).nsys(tmp_path / "a.sqlite"))) == []


def test_a_wait_for_another_stream_is_not_blamed_on_the_cpu(tmp_path):
    def body(job, _):
        job.kernel(BF16, 500)
        job.kernel(BF16, 500)
        job.gpu_free += 9_000_000
        job.kernel(ADAM, 10)
        job.train()

    report = report_of(repeat(12, body).nsys(tmp_path / "a.sqlite"))
    assert report["findings"] == [] and "idle 31%" in report["no_findings"]


@pytest.mark.parametrize("kernel", [ALL_REDUCE, "void vllm::cross_device_reduce_1stage<half>(int)"])
@pytest.mark.parametrize("source", ["nsys", "torch"])
def test_the_time_that_ranks_wait_for_one_is_the_stragglers(tmp_path, source, kernel):
    for rank in range(8):

        def body(job, number, late=9000 * (rank == 5)):
            with job.range(f"step {number}"):
                with job.range("augment"):
                    job.cpu(late)
                job.train()
                job.kernel(kernel, 9500 - late)
                job.sync()

        job = repeat(12, body, rank=rank, host=f"node-{rank // 4}")
        # Each host has a clock of its own.
        name = f"{rank}.sqlite" if source == "nsys" else f"{rank}.pt.trace.json.gz"
        getattr(job, source)(tmp_path / name, started=EPOCH + 100 * (rank // 4))
    report = report_of(tmp_path)
    (finding,) = report["findings"]
    assert (finding["kind"], finding["where"]) == ("straggler", "augment")
    assert finding["share"] == pytest.approx(9 / 28.2, abs=0.01) and "rank 5" in finding["message"]
    assert sorted(gpu["rank"] for gpu in report["gpus"]) == list(range(8))
    assert report["steps"]["count"] == 11 and not report["drift"]


def test_a_comparison_tells_waiting_from_work(tmp_path):
    def play(name, product_us):
        def body(job, number):
            with job.range(f"step {number}"):
                job.kernel(FP32, product_us)
                with job.range("log"):
                    job.item()

        return repeat(12, body).nsys(tmp_path / name)

    comparison = report_of(play("new.sqlite", 9000), against=play("old.sqlite", 3000))["comparison"]
    log = by_name(comparison["ranges"])["log"]
    assert log["after_ns"] - log["before_ns"] == 6e6
    assert log["waiting_after_ns"] - log["waiting_before_ns"] == 6e6
    assert [row["name"] for row in comparison["time"] if row["significant"]] == ["compute/matmul"]


@pytest.mark.parametrize(
    ("kernel", "name", "precision"),
    [
        (FP32, "matmul", "fp32"),
        (BF16, "matmul", "bf16"),
        ("nvjet_hsh_128x256_64x4_2x1_v_bz_coopA_TNT", "matmul", "fp16"),
        ("void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_64x64_nn>(P)", "matmul", "tf32"),
        ("void cutlass::Kernel2<cutlass_80_tensorop_s1688f16gemm_64x64>(P)", "matmul", "fp16"),
        ("void gemv2T_kernel_val<int, __half, __half, float>(T, float)", "matmul", "fp16"),
        ("volta_dgemm_64x64_nn", "matmul", "fp64"),
        ("void convolveNd_dgrad_float_engine<float, (int)3>(int)", "convolution", "fp32"),
        ("void convolveNd_dgrad_float_engine<__half, (int)3>(float)", "convolution", "fp16"),
        ("sm80_xmma_fprop_implicit_gemm_tf32f32_tf32f32_f32_nhwckrsc", "convolution", "tf32"),
        ("fmha_cutlassB_f32_aligned_64x64_k64_sm80(Params)", "attention", "tf32"),
        ("triton_poi_fused_convolution_relu_3", "elementwise", None),
        (
            "void at::native::elementwise_kernel<at::native::conv_depthwise>(int)",
            "elementwise",
            None,
        ),
        ("void convertTensor_kernel<float, __half>(int)", "other", None),
        ("triton_poi_fused_all_gather_into_tensor_2", "elementwise", None),
        (ADAM, "optimizer", None),
        (LAYOUT, "layout", None),
        ("void at::native::reduce_kernel<(int)512, ReduceOp<float>>(T3)", "reduction", None),
        ("void deep_ep::intranode::dispatch<(int)8>(int4 *)", "communication", None),
        ("void multimem_all_reduce_kernel<c10::BFloat16>(T1 *)", "communication", None),
    ],
)
def test_a_kernels_name_gives_its_class_and_precision(kernel, name, precision):
    assert classify(kernel) == (name, precision)
