"""Networks of a user's own class. Only the user names one: a checkpoint never does."""

import ast
import importlib
import inspect
import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from metafit.errors import CheckpointError, InputError
from metafit.models.halves import generator_like
from metafit.models.network import Network, State, WeightFile
from metafit.models.saved_format import GENERATOR, Saved
from metafit.models.warping import WarpingNetwork

log = logging.getLogger(__name__)

OwnClass = type[Network] | str
"""A subclass of one of metafit's networks, or its name as MODULE:CLASS."""


def is_own(kind: type) -> bool:
    return not kind.__module__.startswith("metafit.")


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def stock_base(kind: type[Network]) -> type[Network] | None:
    """Find the architecture of metafit's that `kind` is or derives from."""
    bases = (base for base in kind.__mro__ if issubclass(base, Network) and not is_own(base))
    return next((x for x in bases if "shaped_like" in vars(x) and x is not Network), None)


def import_class(given: OwnClass) -> type[Network]:
    """Import MODULE:CLASS, looking in the current folder first, or FILE.py:CLASS."""
    found: object = given
    if isinstance(given, str):
        where, _, name = given.rpartition(":")
        if not (where and name):
            raise InputError(f"--network takes MODULE:CLASS, as in shop:ShopNet, not {given!r}")
        found = module = _import(where)
        for part in name.split("."):
            if (found := getattr(found, part, None)) is None:
                own = [name for name, x in vars(module).items() if _is_network(x) and is_own(x)]
                raise InputError(
                    f"{getattr(module, '__file__', None) or where} has no {name}"
                    + (f"; its networks are {', '.join(own)}" if own else "")
                )
    if not _is_network(found):
        raise InputError(
            f"{given if isinstance(given, str) else 'network='} is not a subclass of one of "
            "metafit's networks, such as metafit.models.pfafn.Pfafn"
        )
    assert isinstance(found, type)
    return found


def _is_network(found: object) -> bool:
    return isinstance(found, type) and issubclass(found, Network)


def _import(where: str) -> object:
    is_file = where.endswith(".py")
    folder, name = (Path(where).parent, Path(where).stem) if is_file else (Path(), where)
    if is_file and not Path(where).is_file():
        raise InputError(f"--network: {where} is missing")
    sys.path.insert(0, root := str(folder.resolve()))  # A console script has no such entry.
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise InputError(f"there is no module {name} in {root} or on Python's path") from error
        raise InputError(
            f"importing {name} failed with {type(error).__name__}: {error}\n"
            "Run again with --traceback to see where."
        ) from error
    finally:  # Last, it hides no library, and still serves the imports inside functions.
        sys.path.remove(root)
        sys.path += [root] * (root not in sys.path)
    other = getattr(module, "__file__", None)
    if is_file and not (other and Path(other).resolve() == Path(where).resolve()):
        raise InputError(f"Python already has a module {name} ({other}); rename {where}")
    return module


def load_own(kind: type[WarpingNetwork], files: Sequence[WeightFile], *, start: bool) -> Network:
    """Make a network of the user's class, and fill it from a checkpoint's files.

    With `start`, the tensors that the files lack, or have in another shape, stay as initialised.
    """
    source, saved = " with ".join(str(file.path) for file in files), files[0].saved
    state, as_in_file = kind.state_in(files)
    try:
        network = _construct(kind, state, saved).to("cpu", torch.float32)
    except Exception as error:
        cause = f"{as_in_file(error.args[0])} is missing" if type(error) is KeyError else error
        raise CheckpointError(f"cannot make a {kind.__name__} for {source}: {cause}") from error

    refusal = f"{source} does not fit {kind.__name__}"
    if start:
        state = _starting_state(network, state, source, refusal)
    slots = network.matched(state, refusal, as_in_file)
    network.load_state_dict(slots)
    for key, value in network.state_dict().items():
        if not torch.equal(value, slots[key]):
            raise CheckpointError(
                f"{refusal}, which ties {key} to a tensor that has other values there"
            )
    if saved and saved.own_class and saved.own_class.split(":")[-1] != kind.__qualname__:
        log.warning("%s was saved from %s, not %s", source, saved.own_class, class_name(kind))
    return network.eval()


def _starting_state(network: Network, state: State, source: str, refusal: str) -> State:
    """Take the tensors that fit the network, and warn of the others on both sides."""
    initial = network.state_dict()
    fitting = {k: x for k, x in state.items() if k in initial and x.shape == initial[k].shape}
    given, wanted = ([k for k, x in s.items() if x.is_floating_point()] for s in (state, initial))
    unused = [key for key in given if key not in fitting and key not in network.unused_keys]
    if 4 * len(unused) > 3 * len(given):
        raise CheckpointError(
            f"{refusal}, which has a place for only {len(given) - len(unused)} of its {len(given)} "
            "tensors. Subclass the architecture of these weights, and have the constructor pass "
            "**widths on to super().__init__"
        )
    if new := [key for key in wanted if key not in fitting]:
        log.warning("not from %s, and so left as initialised: %s", source, _first_of(new))
    if unused:
        log.warning("%s has no place for %s", type(network).__name__, _first_of(unused))
    return initial | fitting


def _first_of(keys: Sequence[str]) -> str:
    return ", ".join(keys[:5]) + f" and {len(keys) - 5} more" * (len(keys) > 5)


def _construct(kind: type[WarpingNetwork], state: State, saved: Saved | None) -> WarpingNetwork:
    """Call the constructor as it was called before saving, or else with the tensors' widths."""
    if is_own(next(base for base in kind.__mro__ if "shaped_like" in vars(base))):
        return kind.shaped_like(state)
    _, *parameters = inspect.signature(kind.__init__).parameters.values()
    if not parameters:
        return kind()
    if saved and saved.own_class:
        given = {name: _argument(name, text, state) for name, text in saved.arguments.items()}
        positional = [given.pop(name) for name in list(given) if name.isdecimal()]
        return kind(*positional, **given)
    widths: dict[str, Any] = {}
    if base := stock_base(kind):
        with suppress(KeyError):  # The class has exchanged a part; its shapes are checked later.
            usual = base.shaped_like(state).arguments.values()
            widths = dict(zip(inspect.signature(base).parameters, usual, strict=True))
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        widths = {x.name: widths[x.name] for x in parameters if x.name in widths}
    return kind(**widths)


def _argument(name: str, text: str | None, state: State) -> object:
    if text is None:
        raise ValueError(
            f"its argument {name} was no number, string or collection of those, so it was not "
            "saved; give the class a classmethod shaped_like(cls, state) that makes the network"
        )
    if text != GENERATOR:
        return ast.literal_eval(text)
    with suppress(KeyError):
        return generator_like(state)
    return None  # The class exchanges the generator that it is given.


def require_own_layers(network: Network, file: WeightFile) -> None:
    """Refuse a network that lacks a layer which was added or exchanged before saving."""
    layers = dict(network.named_modules(remove_duplicate=False))
    for name, expected in file.saved.own_layers.items() if file.saved else ():
        if name not in layers or type(layers[name]).__name__ != expected:
            raise CheckpointError(
                f"{file.path} was saved with a {expected} as {name}, which {type(network).__name__}"
                " has not; put it there in a subclass's constructor, and give that as --network"
            )
