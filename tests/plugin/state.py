"""Stages with many kinds of state, each of which holds one number."""

import collections
import contextvars
import functools
import itertools
import queue
import sys
import threading
from types import SimpleNamespace

import torch
from torch import nn

from tests.plugin.trainer import WIDTH

NAMES = itertools.count()


class Slotted:
    __slots__ = ("number",)


def field_of(owner, name):
    setattr(owner, name, 0)
    return (lambda: getattr(owner, name)), (lambda: setattr(owner, name, getattr(owner, name) + 1))


def kept(module, value):
    setattr(module, f"state{next(NAMES)}", value)
    return value


def closure(_module):
    number = 0

    def bump():
        nonlocal number
        number += 1

    return (lambda: number), bump


def global_variable(_module):
    scope = {"__name__": __name__, "number": 0}
    exec("def bump():\n global number\n number += 1\ndef read():\n return number", scope)
    return scope["read"], scope["bump"]


def iterator(module):
    source = kept(module, iter(range(999)))
    return (lambda: 999 - source.__length_hint__()), (lambda: next(source))


def generator(module):
    def count():
        for number in itertools.count():  # noqa: UP028
            yield number

    source = kept(module, count())
    next(source)
    return (lambda: source.gi_frame.f_locals["number"]), (lambda: next(source))


def waiting_line(module):
    line = kept(module, queue.Queue())
    return line.qsize, (lambda: line.put(None))


def cache(_module):
    cached = functools.cache(lambda key: key)
    read = lambda: cached.cache_info().currsize  # noqa: E731
    return read, (lambda: cached(read()))


def context_variable(_module):
    variable = contextvars.ContextVar("number", default=0)
    return variable.get, (lambda: variable.set(variable.get() + 1))


def container(make, module):
    items = kept(module, make())
    return (lambda: len(items)), (lambda: items.append(None))


def tensor_hook(module):
    weight = module.map.weight
    return (lambda: len(weight._backward_hooks or ())), (
        lambda: weight.register_hook(lambda g: g * 0.9)
    )


def module_hook(module):
    inner = kept(module, nn.Identity())
    return (lambda: len(inner._forward_hooks)), (
        lambda: inner.register_forward_hook(lambda *_: None)
    )


def nested(module):
    inner = SimpleNamespace()
    kept(module, SimpleNamespace(a=SimpleNamespace(b=[SimpleNamespace(c=inner)])))
    return field_of(inner, "number")


# Each makes a pair of functions: one reads the number, and one adds 1 to it.
KINDS = {
    "attribute": lambda module: field_of(module, f"number{next(NAMES)}"),
    "slot": lambda module: field_of(kept(module, Slotted()), "number"),
    "nested object": nested,
    "class attribute": lambda module: field_of(type(kept(module, type("Own", (), {})())), "number"),
    "global": global_variable,
    "another module": lambda _: field_of(sys.modules[__name__], f"number{next(NAMES)}"),
    "closure": closure,
    "thread-local": lambda module: field_of(kept(module, threading.local()), "number"),
    "context variable": context_variable,
    "iterator": iterator,
    "generator": generator,
    "queue": waiting_line,
    "list": functools.partial(container, list),
    "deque": functools.partial(container, collections.deque),
    "cache": cache,
    "tensor attribute": lambda module: field_of(module.map.weight, f"number{next(NAMES)}"),
    "tensor hook": tensor_hook,
    "module hook": module_hook,
}


class Stateful(nn.Module):
    """Each habit is the kind of a number that the output depends on, and when it changes: None for
    every call, else the kind of the flag that marks the first call as done."""

    def __init__(self, habits):
        super().__init__()
        self.map = nn.Linear(WIDTH, WIDTH)
        self.habits = [(KINDS[kind](self), flag and KINDS[flag](self)) for kind, flag in habits]

    def forward(self, x):
        for (read, bump), flag in self.habits:
            if not flag or not flag[0]():
                bump()
                if flag:
                    flag[1]()
            x = x + 0.1 * read()
        return torch.sin(self.map(x))
