"""Short forms of kernel names, and of times, for people to read."""

import math
import re
import time

from dsw_agent.text import printable

_NOISE = re.compile(r"(?:\b\w+|<unnamed>|\(anonymous namespace\))::|\([a-z ]+\)(?=-?\d)")
# Libraries launch hundreds of kernels through these, with the real name in the arguments.
_WRAPPER = re.compile(r"(?:[kK]ernel2?|device_kernel)<(.+)>")
_PYTORCH_WRAPPER = re.compile(r"\w*?(elementwise|reduce|multi_tensor_apply)_kernel\w*<(.+)>")
_PLUMBING = re.compile(
    r"\b(?:\d+|void|gpu_kernel\w*|[AB]?(?:Unary|Binary)Functor|ReduceOp|func_wrapper_t"
    r"|\w*TensorList\w*Metadata)\b[<>, ]*"
)
_SEEN = 50  # characters of a name, in a narrow column
_TYPES = ("float", "double", "Half", "BFloat16", "int", "long", "bool", "char", "unsigned")


def without_parameters(name: str) -> str:
    return _without_last(name.removeprefix("void "), "(", ")")


def short_name(name: str) -> str:
    """A kernel's name, beginning with what tells it from others."""
    short = printable(name)
    if short.startswith("_Z"):
        return _words_of_mangled(short) or short
    short = _NOISE.sub("", without_parameters(short).replace("::Kernel_traits<", "<"))
    if wrapped := _WRAPPER.fullmatch(short):
        return wrapped[1]
    if wrapped := _PYTORCH_WRAPPER.fullmatch(short):
        words = re.findall(r"[A-Za-z_]\w*", _PLUMBING.sub("", wrapped[2]))
        types = [word for word in words if word in _TYPES]
        if others := [word for word in words if word not in _TYPES]:
            return f"{wrapped[1]} {others[0]}{f'<{types[0]}>' if types else ''}"
    return short


def short_names(names: list[str]) -> list[str]:
    """For one table. Where two begin alike, each begins with the first words that differ."""
    shorts = list(map(short_name, names))
    words = [re.findall(r"[A-Za-z0-9]+", printable(name)) for name in names]
    labels = []
    for short, own in zip(shorts, words, strict=True):
        places = {
            next(
                (n for n, pair in enumerate(zip(own, theirs, strict=False)) if len(set(pair)) > 1),
                -1,
            )
            for other, theirs in zip(shorts, words, strict=True)
            if other[:_SEEN] == short[:_SEEN]
        }
        differing = " ".join(clipped(own[n], 20) for n in sorted(places - {-1})[:3])
        labels.append(f"[{differing}] {short}" if differing else short)
    return labels


def function_name(name: str) -> str:
    """Without its template arguments too, as ncu's `--kernel-name` takes it."""
    return re.split(r"::| ", _without_last(_without_last(name, "(", ")"), "<", ">"))[-1]


def clipped(name: str, width: int = 60) -> str:
    return name if len(name) <= width else f"{name[: width - 3]}..."


def nanoseconds(value: float) -> str:
    for unit in ("ns", "us", "ms"):
        if abs(value) < 999.5:
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value:.3g} s" if value < 999.5 else f"{value:.0f} s"


def round_ticks(highest: float) -> list[float]:
    """Up to six round values from 0, the last of which is at least `highest`."""
    power = 10.0 ** math.floor(math.log10(max(highest, 4) / 4))
    tick = next(power * n for n in (1, 2, 5, 10) if power * n * 5 >= highest)
    return [n * tick for n in range(1 + math.ceil(max(highest, 1) / tick))]


def _without_last(text: str, opening: str, closing: str) -> str:
    """Without the brackets that the text ends in, and what they hold."""
    if text.endswith(closing):
        depth = 0
        for position in reversed(range(len(text))):
            depth += {closing: 1, opening: -1}.get(text[position], 0)
            if depth == 0:
                return text[:position] or text
    return text


def _words_of_mangled(name: str) -> str:
    """Each word of a mangled name follows its length."""
    words, position = [], 0
    while found := re.compile(r"(?<![iS\d])\d+(?=[A-Za-z])").search(name, position):
        position = found.end() + int(found[0][:4])
        words.append(name[found.end() : position])
    return " ".join(
        dict.fromkeys(word for word in words if word not in ("device_kernel", "kernel"))
    )


def clock(moment: float) -> str:
    """In the local time zone, as the job's own log is."""
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))


def process_in_words(pid: int, rank: int | None) -> str:
    return f"process {pid}" if rank is None else f"rank {rank}"


def label_in_words(label: str) -> str:
    """A label of the GPU's time, such as `idle/input`."""
    use, detail, *_ = *label.split("/"), ""
    if use == "compute":
        return _DETAILS.get(detail, f"{detail} kernels")
    return f"{use}: {_DETAILS[detail]}" if detail else use


_DETAILS = {
    "graph": "CUDA graphs",
    "small_grid": "kernels with a small grid",
    "pageable": "pageable memory",
    "not_overlapped": "host and GPU",
    "unified": "unified memory",
    "on_device": "on the GPU",
    "input": "waiting for input",
    "launches": "between launches",
    "sync": "after synchronizing",
    "allocator": "allocating memory",
    "cpu": "other CPU work",
    "queued": "waiting for another stream or GPU",
    # From metrics alone.
    "memory": "kernels that DRAM limits",
    "tensor": "kernels on the tensor cores",
    "few_sms": "kernels on few SMs",
    "unknown": "other kernels",
    "pcie": "host and GPU",
    "stall": "stalls",
    "long": "long gaps",
    "short": "short gaps",
}
