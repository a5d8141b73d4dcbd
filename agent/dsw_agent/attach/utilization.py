"""The NVML view: each GPU's utilisation, memory and power, all the time. It needs no slot."""

import contextlib
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

import msgspec

from dsw_agent.attach import children, pieces
from dsw_agent.host.gpus import Gpu, Sample

PERIOD_SECONDS = 0.5


class Utilization:
    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self.has_seen = False
        self._gpus = gpus
        self._readings: queue.SimpleQueue[tuple[float, Sample]] = queue.SimpleQueue()
        sampler = [sys.executable, "-m", "dsw_agent.host.nvml_sampler", str(PERIOD_SECONDS)]
        command = [*sampler, *(gpu.uuid for gpu in gpus)]
        # It costs little, and a late reading would date a stall wrongly.
        self._child = children.start(command, stdout=subprocess.PIPE, niceness=0)
        threading.Thread(target=self._read, daemon=True).start()

    def move_into(self, piece: pieces.Piece) -> None:
        """Hand over the readings since the last call."""
        readings = [self._readings.get() for _ in range(self._readings.qsize())]
        samples = [sample for _, sample in readings]
        piece.reading_times = [round(moment, 2) for moment, _ in readings]
        for gpu in self._gpus:
            log = pieces.Gpu(gpu.index, gpu.uuid, gpu.bus_id, gpu.name)
            for sample in samples:
                log.utilization_percent.append(_whole(sample.utilization_ratio.get(gpu.uuid), 0.01))
                log.memory_mib.append(_whole(sample.memory_used_bytes.get(gpu.uuid), 2**20))
                log.power_watts.append(_whole(sample.power_watts.get(gpu.uuid), 1))
            piece.gpus.append(log)

    def close(self) -> None:
        self._child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it is stuck in the driver
            self._child.wait(1)

    def _read(self) -> None:
        assert self._child.stdout
        last = 0.0
        for line in self._child.stdout:
            now, before, last = time.time(), last, time.time()
            # Lines that piled up while `attach` was suspended have no known time.
            if now - before > PERIOD_SECONDS / 5:
                with contextlib.suppress(msgspec.DecodeError):  # the driver's library can print too
                    sample = msgspec.json.decode(line, type=Sample)
                    self.has_seen = self.has_seen or bool(sample.utilization_ratio)
                    self._readings.put((now, sample))


def _whole(value: float | None, unit: float) -> int | None:
    return None if value is None else round(value / unit)
