"""Reading a pickle as plain data: nothing that it names is imported, made or called.

A restricted `pickle.Unpickler` is not enough for a damaged file, in which one wrong index makes it
allocate gigabytes. Here time and memory grow only with the bytes that are read.
"""

import pickletools
from collections.abc import Collection
from typing import IO, Any

_MOST_STEPS = 3_000_000  # ten times those of a snapshot
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "SHORT_BINUNICODE", "BINUNICODE"}
_LITERALS |= {"NONE", "SHORT_BINBYTES", "BINBYTES"}


class Described(dict[Any, Any]):
    """Stands in for a pickled object: its constructor's name, arguments, state and items."""

    def __init__(self, name: str, arguments: tuple[Any, ...] = ()) -> None:
        self.name, self.arguments = name, arguments
        self.state: Any = None


def read_pickle(file: IO[bytes], names: Collection[str]) -> Any:
    """Read the next pickle in `file`, whose `read` must not allocate more bytes than are left.

    Raises ValueError, LookupError, TypeError or AttributeError if it is damaged.
    """
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[Any, Any] = {}

    def named(module: str, name: str) -> Described:
        if (whole := module + "." + name) not in names:
            raise ValueError(f"unsupported GLOBAL {whole[:100]}")  # in torch.load's words
        return Described(whole)

    def set_items(target: dict[Any, Any], flat: list[Any]) -> None:
        # Hashing a nest of tuples may never end, and long integers can all hash alike.
        plain = (type(key) is str or (type(key) is int and abs(key) < 2**31) for key in flat[::2])
        if not isinstance(target, dict) or not all(plain):
            raise TypeError("no dictionary's key")
        target.update(zip(flat[::2], flat[1::2], strict=True))

    for step, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        if step > _MOST_STEPS:
            raise ValueError("too long")
        marked: list[Any] = []
        if opcode.name in ("TUPLE", "APPENDS", "ADDITEMS", "SETITEMS"):
            marked, stack = stack, outer.pop()
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case literal if literal in _LITERALS:
                stack.append(argument)
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode.name == "NEWTRUE")
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "MARK":
                outer.append(stack)
                stack = []
            case "TUPLE" | "EMPTY_TUPLE":
                stack.append(tuple(marked))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple([stack.pop() for _ in range(int(opcode.name[-1]))][::-1]))
            case "APPEND":
                stack[-2].append(stack.pop())
            case "APPENDS" | "ADDITEMS":
                stack[-1].extend(marked)
            case "SETITEM":
                set_items(stack[-3], [stack.pop(-2), stack.pop()])
            case "SETITEMS":
                set_items(stack[-1], marked)
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL":
                stack.append(named(*str(argument).split(" ")))
            case "STACK_GLOBAL":
                stack.append(named(stack.pop(-2), stack.pop()))
            case "REDUCE" | "NEWOBJ":
                stack.append(Described(stack.pop(-2).name, stack.pop()))
            case "BINPERSID":
                stack.append(Described("persistent", stack.pop()))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case other:
                raise ValueError(f"the opcode {other}")
    [content] = stack
    return content
