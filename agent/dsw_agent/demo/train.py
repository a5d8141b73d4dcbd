"""A small training job with a common mistake, for the demo and the tutorial.

With PyTorch and a GPU it trains a model. Without them it sleeps in place of the model, and needs
the `nvtx` package. It needs nothing of dsw-agent, so copy it anywhere.
"""

import argparse
import contextlib
import os
import random
import time
from typing import Any

BATCH_SIZE = 64
WIDTH = 4096


class Loader:
    """Picks samples at random, and never the same one twice."""

    def __init__(self, fixed: bool, steps_done: int) -> None:
        # The mistake: a search in a list takes longer with every sample that is added.
        self.seen: set[int] | list[int] = set() if fixed else []
        self.remember = self.seen.add if isinstance(self.seen, set) else self.seen.append
        for _ in range(steps_done * BATCH_SIZE):
            self.remember(random.randrange(10**9))

    def next_batch(self) -> list[int]:
        batch: list[int] = []
        while len(batch) < BATCH_SIZE:
            if (sample := random.randrange(10**9)) not in self.seen:
                self.remember(sample)
                batch.append(sample)
        return batch


class GpuModel:
    def __init__(self) -> None:
        import torch

        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        self.mark = torch.cuda.nvtx.range
        self._table = torch.randn(1000, 32, WIDTH, device="cuda")
        self._layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(2)))
        self._optimizer = torch.optim.SGD(self._layers.cuda().parameters(), lr=0.01)

    def forward(self, batch: list[int]) -> None:
        inputs = self._table[[sample % len(self._table) for sample in batch]]
        self._loss = (self._layers(inputs) - inputs).square().mean()

    def backward(self) -> None:
        self._optimizer.zero_grad()
        self._loss.backward()
        self._optimizer.step()
        self._loss.item()  # waits for the GPU, as logging the loss does


class SleepingModel:
    def __init__(self, ranges: bool) -> None:
        self.mark: Any = contextlib.nullcontext
        if ranges:
            import nvtx

            self.mark = nvtx.annotate

    def forward(self, batch: list[int]) -> None:
        time.sleep(0.004)

    def backward(self) -> None:
        time.sleep(0.008)


def has_gpu() -> bool:
    try:
        import torch
    except ImportError:
        return False
    return bool(torch.cuda.is_available())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="run without the mistake")
    parser.add_argument("--seconds", type=float, default=6, help="how long to train (default: 6)")
    parser.add_argument("--resume", type=int, default=0, metavar="N", help="start after N steps")
    parser.add_argument("--no-gpu", action="store_true", help="sleep even where there is a GPU")
    parser.add_argument("--no-ranges", action="store_true", help="sleep without needing `nvtx`")
    args = parser.parse_args()

    on_gpu = not (args.no_gpu or args.no_ranges) and has_gpu()
    model = GpuModel() if on_gpu else SleepingModel(ranges=not args.no_ranges)
    loader = Loader(args.fixed, args.resume)
    steps, end = 0, time.monotonic() + args.seconds
    while time.monotonic() < end:
        with model.mark(f"step {steps}"):
            with model.mark("data"):
                batch = loader.next_batch()
            with model.mark("forward"):
                model.forward(batch)
            with model.mark("backward"):
                model.backward()
        steps += 1
    print(f"train.py: {steps} steps in {args.seconds:g} s")


if __name__ == "__main__":
    main()
