"""Plays a job on a model of a CPU and a GPU's queue, and saves it as either profiler would.

The kernel names are real ones, and the times are of the size that real recordings show.
"""

import contextlib
import gzip
import json

from report.exports import CALLS, EPOCH, KERNELS, Export

_EACH = "void at::native::vectorized_elementwise_kernel<(int)4, at::native::{}<float>>(int, T2, T3)"
ADD, MUL, SQRT = (_EACH.format(name) for name in ("CUDAFunctor_add", "MulFunctor", "sqrt_kernel"))
BF16 = "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_stages_32x5_nn"
FP32 = "ampere_sgemm_128x64_tn"
FLASH = (
    "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<(int)64, cutlass::bfloat16_t>>(P)"
)
NORM = "void at::native::vectorized_layer_norm_kernel<float, float>(int, T2)"
EMBED = "void at::native::indexSelectLargeIndex<float, long>(T1, T2)"
SOFTMAX = "void at::native::cunn_SoftMaxForward<(int)4, float>(T4 *, int)"
LOSS = "void at::native::nll_loss_forward_reduce_cuda_kernel_2d<float>(T1 *)"
ADAM = "void at::native::multi_tensor_apply_kernel<at::native::FusedAdamMathFunctor<float>>(T1)"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
UP, DOWN, WITHIN, MIGRATE = 1, 2, 8, 11
_TORCH_COPIES = {UP: "HtoD", DOWN: "DtoH", WITHIN: "DtoD"}
US = 1000


class Job:
    """Times are given in microseconds."""

    def __init__(self, *, pid=100, rank=None, host=None, gpu="NVIDIA A100", major=8):
        self.pid, self.rank, self.host, self.gpu, self.major = pid, rank, host, gpu, major
        self.thread = pid
        self.now = self.gpu_free = 1000 * US
        self.kernels, self.copies, self.calls, self.ranges = [], [], [], []

    def cpu(self, us):
        self.now += round(us * US)

    def call(self, name, us):
        self.calls.append((name, self.now, self.now + round(us * US), self.thread))
        self.cpu(us)
        return len(self.calls)

    def kernel(self, name, us, *, blocks=1024, stream=7):
        launch = self.call("cudaLaunchKernel", 5)
        self.kernels.append((name, *self._run(us), blocks, stream, launch))

    def copy(self, kind, us, size, *, pageable=False):
        launch = self.call("cudaMemcpyAsync", 5)
        self.copies.append((kind, *self._run(us), size, pageable, launch))

    def sync(self):
        self.call("cudaStreamSynchronize", max(self.gpu_free - self.now, 0) / US + 3)

    def item(self):
        self.copy(DOWN, 2, 4, pageable=True)
        self.sync()

    @contextlib.contextmanager
    def range(self, name):
        start = self.now
        self.cpu(1)
        yield
        self.cpu(1)
        self.ranges.append((name, start, self.now, self.thread))

    @contextlib.contextmanager
    def on_thread(self, number):
        self.thread = self.pid + number
        yield
        self.thread = self.pid

    def forward(self, product=BF16, layers=6):
        """3 ms for each layer."""
        self.kernel(EMBED, 50)
        for _ in range(layers):
            for name, us in (
                (NORM, 100),
                (product, 1400),
                (FLASH, 500),
                (product, 900),
                (ADD, 100),
            ):
                self.kernel(name, us)
        self.kernel(SOFTMAX, 50)
        self.kernel(LOSS, 20)

    def train(self, product=BF16):
        """A healthy step of about 18.7 ms, which ends when the GPU has finished."""
        self.copy(UP, 50, 1 << 20)
        self.forward(product)
        self.kernel(ADAM, 500)
        self.item()

    def _run(self, us):
        start = max(self.now, self.gpu_free + US)
        self.gpu_free = start + round(us * US)
        return start, self.gpu_free

    def nsys(self, path, *, ranges=True, started=EPOCH):
        seconds = max(self.now, self.gpu_free) / 1e9 + 0.01
        with Export(path, started=started, seconds=seconds) as export:
            export.add("TARGET_INFO_GPU", id=0, name=self.gpu, smCount=108, computeMajor=self.major)
            export.origin(host=self.host, rank=self.rank)
            self._add_work(export)
            if self.calls:
                names, starts, ends, threads = zip(*self.calls, strict=True)
                export.add(
                    CALLS,
                    start=starts,
                    end=ends,
                    nameId=export.strings(names),
                    globalTid=[self.pid << 24 | thread for thread in threads],
                    correlationId=range(1, len(names) + 1),
                )
            for name, start, end, thread in self.ranges * ranges:
                export.nvtx(name, start, end, pid=self.pid, tid=thread)
        return path

    def _add_work(self, export):
        owner = {"deviceId": 0, "globalPid": self.pid << 24}
        if self.kernels:
            names, *columns = zip(*self.kernels, strict=True)
            table = dict(
                zip(("start", "end", "gridX", "streamId", "correlationId"), columns, strict=True)
            )
            export.add(KERNELS, demangledName=export.strings(names), **table, **owner)
        for kind, start, end, size, pageable, launch in self.copies:
            sides = {"srcKind": 2, "dstKind": 2}
            if kind in (UP, DOWN):
                sides["srcKind" if kind == UP else "dstKind"] = int(not pageable)
            times = {"start": start, "end": end, "streamId": 7, "correlationId": launch}
            export.add(
                "CUPTI_ACTIVITY_KIND_MEMCPY", copyKind=kind, bytes=size, **times, **sides, **owner
            )

    def trace(self, *, started=EPOCH):
        def event(cat, name, start, end, thread, **args):
            where = (
                {"pid": self.pid, "tid": thread} if thread else {"pid": 0, "tid": args["stream"]}
            )
            times = {"ts": start / US, "dur": (end - start) / US}
            return {"ph": "X", "cat": cat, "name": name, **where, **times, "args": args}

        events = [event("user_annotation", *each) for each in self.ranges]
        events += [event("cuda_runtime", *c, correlation=n) for n, c in enumerate(self.calls, 1)]
        for name, start, end, blocks, stream, launch in self.kernels:
            args = {"device": 0, "stream": stream, "correlation": launch, "grid": [blocks, 1, 1]}
            events.append(event("kernel", name, start, end, None, **args))
        for kind, start, end, size, pageable, launch in self.copies:
            name = (
                f"Memcpy {_TORCH_COPIES[kind]} ({'Pageable' if pageable else 'Pinned'} -> Device)"
            )
            args = {"device": 0, "stream": 7, "correlation": launch, "bytes": size}
            events.append(event("gpu_memcpy", name, start, end, None, **args))
        device = {"id": 0, "name": self.gpu, "numSms": 108, "computeMajor": self.major}
        trace = {"deviceProperties": [device], "baseTimeNanoseconds": started * 10**9}
        if self.rank is not None:
            trace["distributedInfo"] = {"rank": self.rank}
        return trace | {"traceEvents": events}

    def torch(self, path, **options):
        with (gzip.open if path.suffix == ".gz" else open)(path, "wt") as file:
            json.dump(self.trace(**options), file, indent=1)
        return path


def repeat(steps, body, **options):
    """A job that calls `body(job, number)` for each step."""
    job = Job(**options)
    for number in range(steps):
        body(job, number)
    return job
