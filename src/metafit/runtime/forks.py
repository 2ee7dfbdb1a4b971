"""Forking a process that has loaded a model, as gunicorn's preload and multiprocessing do.

The child inherits every object, but only the thread that forked. A lock that another thread held
would never come free there, and a library that waits for its own threads would hang.
"""

import ctypes
import os
import threading
import weakref
from contextlib import ExitStack
from typing import Protocol


class Inherited(Protocol):
    def forked(self) -> None:
        """Called in the child, before anything else runs there."""


postponed = threading.RLock()
"""A fork waits while another thread holds this lock."""

_watched: weakref.WeakKeyDictionary[Inherited, "threading.RLock"] = weakref.WeakKeyDictionary()
_held: list[ExitStack] = []


def watch(owner: Inherited) -> threading.RLock:
    """Call `owner.forked()` in each forked child. A fork waits for the lock that this returns."""
    with postponed:
        return _watched.setdefault(owner, threading.RLock())


def abandon(resource: object) -> None:
    """Keep `resource`'s destructors from ever running in this process, even as it exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))


def _before() -> None:
    postponed.acquire()
    _held.append(locks := ExitStack())
    locks.callback(postponed.release)
    for lock in list(_watched.values()):
        locks.enter_context(lock)


def _in_parent() -> None:
    _held.pop().close()


def _in_child() -> None:
    with _held.pop():
        for owner in list(_watched):
            owner.forked()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
