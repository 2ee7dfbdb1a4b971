"""Finding a network's tensors among all that a training script saved in one file."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from torch import Tensor

from metafit.errors import CheckpointError
from metafit.models.halves import half_of, is_teacher
from metafit.models.network import State, WeightFile

log = logging.getLogger(__name__)

Recognises = Callable[[WeightFile], object]

_USUAL = ("state_dict", "model_state_dict", "model", "net", "module")
"""Of several networks in a file, the one under the first of these names is meant."""
_COUNTERS = ("total_ops", "total_params")  # which thop's profiler leaves in every layer
_DEEPEST = 12
_FIRST_WORD = re.compile(r"[._/:-]*[^._/:-]+[._/:-]")


def flattened(content: object) -> dict[str, Tensor]:
    """Collect the tensors of nested dictionaries and lists, with a slash between the levels."""
    tensors, seen = {}, set()

    def visit(key: str, value: object) -> None:
        if isinstance(value, Tensor):
            tensors[key.removeprefix("/")] = value
        elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
            seen.add(id(value))  # A pickle can contain itself.
            for name, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
                visit(f"{key}/{name}", inner)

    visit("", None if isinstance(content, Tensor) else content)
    return tensors


def network_in(file: WeightFile, recognises: Recognises) -> WeightFile:
    """Keep the tensors of one network, or of its two halves, and drop their keys' prefixes."""
    state = {
        key.replace("_orig_mod.", ""): tensor  # torch.compile's, around the whole or any part
        for key, tensor in file.state.items()
        if key.rpartition(".")[2] not in _COUNTERS
    }
    if not state:
        raise CheckpointError(f"{file.path} holds no state dict")
    file = replace(file, state=state)
    parts = dict(_parts(file, recognises))
    parts = {at: part for at, part in parts.items() if not is_teacher(part)} or parts
    if not parts:
        return replace(file, state=_unwrapped(state))

    chosen = []
    for half in dict.fromkeys(map(half_of, parts.values())):
        first, *others = sorted((at for at in parts if half_of(parts[at]) == half), key=_rank)
        if others and _rank(others[0]) == _rank(first):
            raise CheckpointError(
                f"{file.path} holds more than one {half or 'network'}, under {first} and "
                f"{others[0]}; save the one that you mean by itself"
            )
        chosen.append(first)
    if left := [k for k in state if k.endswith(".weight") and not k.startswith(tuple(chosen))]:
        read = " and ".join(f"{prefix}*" for prefix in chosen)
        log.warning("reading %s from %s, and not other weights like %s", read, file.path, left[0])
    return replace(file, state={k: x for at in chosen for k, x in parts[at].state.items()})


def _parts(
    file: WeightFile, recognises: Recognises, prefix: str = "", depth: int = 0
) -> Iterator[tuple[str, WeightFile]]:
    """Yield each shortest prefix under which there is a known network, with that network."""
    if recognises(file):
        yield prefix, replace(file, state=_outermost(file.state))
    elif depth < _DEEPEST:
        groups: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in file.state.items():
            if word := _FIRST_WORD.match(key):
                groups[word[0]][key[word.end() :]] = tensor
        for start, state in groups.items():
            yield from _parts(replace(file, state=state), recognises, prefix + start, depth + 1)


def _rank(prefix: str) -> list[int]:
    names = re.split("[./]", prefix)
    return [_USUAL.index(name) if name in _USUAL else len(_USUAL) for name in names]


def _unwrapped(state: State) -> State:
    """Drop the usual prefixes from the keys of a network that is not known by its keys."""
    for start in (*(f"{name}/" for name in _USUAL), "module."):
        if inner := {k.removeprefix(start): x for k, x in state.items() if k.startswith(start)}:
            return _unwrapped(inner)
    return _outermost(state) or state


def _outermost(state: State) -> State:
    """Leave out the dictionaries beside the weights, such as an optimiser's."""
    return {key: tensor for key, tensor in state.items() if "/" not in key}
