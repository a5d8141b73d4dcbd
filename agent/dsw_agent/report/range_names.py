"""What a range's name says about the code in it. A path is the names from the outermost range."""

import re

SEPARATOR = "\0"  # between the names in a path; no name can hold it

_NUMBER = re.compile(
    r"(?<![^\W_])\d+(?![^\W_])|(?i:(?<=step)|(?<=iter)|(?<=iteration)|(?<=batch))\d+"
)
_STEP = r"(step|iter|iteration|batch)"


def _words(pattern: str) -> re.Pattern[str]:
    """Matches at the start of a word, also in `snake_case` and `CamelCase`."""
    return re.compile(rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:{pattern})")


WARM_UP = _words(r"(warm|start)[ _-]?up")
EVALUATION = _words(r"eval|valid|val(?![a-z])|test")
LOADER = _words(
    r"data(?![ _]?parallel)|dataloader|loader|load(ing)?(?![a-z])|(next|get|fetch|read)[ _]?batch"
    r"|fetch|collate|augment|preprocess|input(?![ _]?(layer|norm|emb))|dali"
)
# Work that can lie between two steps, and is not the next batch.
CHORE = _words(r"save|saving|checkpoint|ckpt|log(ging|ger)?(?![a-z])|metric|eval|valid|gc(?![a-z])")
SAVING = _words(r"save|saving|checkpoint|ckpt")
_MODEL = _words(r"forward|backward|optim|loss")
OPTIMIZER = _words(r"optim|adam|sgd")
LAYER = _words(r"layer|block|expert")
COLLECTIVE = _words(r"all_?(reduce|gather)|reduce_?scatter|barrier|nccl")
_LONGER_THAN_A_STEP = _words(r"epoch")
_LIBRARY = re.compile(
    r"::|^(?i:dali|nccl|cublas\w*|cudnn|cub|cccl|thrust|tsl|xla\w*|tensorrt|mpi|ucx|nvshmem|gloo):"
    r"|\[DALI\]|^Xla|^Thunk|DataLoader|^Optimizer\.|^autograd|\wBackward|^nn\.Module"
    r"|^Torch-Compiled|^Compiled|^triton_|^record_param_comms|^DistributedDataParallel"
)
_CLEAR_STEP = re.compile(
    rf"(?:(?<![a-z])|profiler|train|global){_STEP}([ _:=\[(-]*#|$)|^execute_context", re.IGNORECASE
)
_PART_OF_A_STEP = _words(r"optim|sched|micro|copy|zero|scaler|lr(?![a-z])")


def fold(name: str) -> str:
    """`step 559` and `iteration7` become `step #` and `iteration#`; `conv1` and `fp16` stay."""
    return _NUMBER.sub("#", name)


def number_in(name: str) -> int:
    """The last number, as in `epoch 2 step 7`, or -1."""
    found = _NUMBER.findall(name)
    return int(found[-1]) if found and len(found[-1]) < 10 else -1


def name_of(path: str) -> str:
    return path.rpartition(SEPARATOR)[2]


def outer_paths(path: str) -> list[str]:
    """The path itself and those of the ranges around it, the outermost first."""
    names = path.split(SEPARATOR)
    return [SEPARATOR.join(names[:depth]) for depth in range(1, len(names) + 1)]


def is_clearly_a_step(name: str) -> bool:
    others = (_LIBRARY, WARM_UP, LOADER, _PART_OF_A_STEP)
    return bool(_CLEAR_STEP.search(name)) and not any(each.search(name) for each in others)


def may_be_a_step(name: str) -> bool:
    return not any(each.search(name) for each in (_LIBRARY, WARM_UP, LAYER, _LONGER_THAN_A_STEP))


def is_loading(path: str) -> bool:
    """An operator's name, such as `aten::set_data`, says nothing about it."""
    names = [name for name in path.split(SEPARATOR) if "::" not in name]
    return any(map(LOADER.search, names)) and not any(map(SAVING.search, names))


def is_other_work(path: str) -> bool:
    """Whether the code is known to do something else than fetch the next batch."""
    names = [name for name in path.split(SEPARATOR) if not is_clearly_a_step(name)]
    return any(SAVING.search(name) or _MODEL.search(name) for name in names) or any(
        map(CHORE.search, names[-1:])
    )


def innermost(amounts: dict[str, float], least: float) -> str | None:
    """The deepest path with at least this amount."""
    enough = [path for path, amount in amounts.items() if amount >= least > 0]
    return max(enough, key=lambda path: (path.count(SEPARATOR), amounts[path]), default=None)


def meant_by(wanted: str, names: list[str]) -> str | None:
    """The name for `--step`: `step` also finds `step #` and `train:step`."""
    folded = fold(wanted.removeprefix(":"))
    loose = (name for name in names if folded in (name.rstrip("#_-: "), name.partition(":")[2]))
    return folded if folded in names else next(loose, None)
