"""Drives either flavour of the Python clients with the same blocking calls, and notes which of
their public members were left unused."""

import dataclasses
import inspect
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum

import pytest
from anyio.from_thread import start_blocking_portal
from opensandbox.config import ConnectionConfig, ConnectionConfigSync
from pydantic import BaseModel

from harness.lab.node import API

PACKAGES = ("opensandbox", "code_interpreter")
_PROXIED = pytest.param(True, marks=pytest.mark.filterwarnings("ignore:use_server_proxy is depre"))
every_route = pytest.mark.parametrize("proxied", [False, _PROXIED], ids=["direct", "proxied"])
every_flavour = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


class Driver:
    def __init__(self, node, is_async, proxied):
        self.node, self.is_async, self.proxied = node, is_async, proxied
        self.used = {}

    def __enter__(self):
        self._stack = ExitStack()
        # The loop has a thread of its own, so that a pool's tasks go on between calls.
        self._portal = self._stack.enter_context(start_blocking_portal())
        return self

    def __exit__(self, *_):
        self._stack.close()

    def config(self):
        kind = ConnectionConfig if self.is_async else ConnectionConfigSync
        return kind(domain=API, api_key=self.node.key, use_server_proxy=self.proxied)

    def pick(self, sync, asynchronous):
        return self.watch(asynchronous if self.is_async else sync)

    def watch(self, value):
        kind = value if inspect.isclass(value) else type(value)
        if not is_client(kind):
            return value
        return Watched(self, value, self.used.setdefault(kind, set()))

    def call(self, function, *arguments, **options):
        arguments = [each._target if isinstance(each, Watched) else each for each in arguments]

        async def in_loop():
            result = function(*arguments, **options)
            return await result if inspect.isawaitable(result) else result

        return self._portal.call(in_loop) if self.is_async else function(*arguments, **options)

    def drain(self, stream):
        async def chunks():
            return [chunk async for chunk in stream]

        return b"".join(self._portal.call(chunks) if self.is_async else stream)

    @contextmanager
    def enter(self, manager):
        with self._portal.wrap_async_context_manager(manager) if self.is_async else manager as it:
            yield it

    def unused(self, package):
        """Covers every object that a used member returned, so a new service is found as well."""
        return sorted(
            f"{kind.__name__}.{name}"
            for kind, used in self.used.items()
            if kind.__module__.startswith(package)
            for name in members(kind) - used
        )


class Watched:
    def __init__(self, driver, target, used):
        self._driver, self._target, self._used = driver, target, used

    def __call__(self, **options):
        return self._driver.watch(self._driver.call(self._target, **options))

    def __getattr__(self, name):
        member = getattr(self._target, name)
        if not inspect.isroutine(member):
            self._used.add(name)
            return self._driver.watch(member)

        def method(*arguments, **options):
            self._used.add(name)
            return self._driver.watch(self._driver.call(member, *arguments, **options))

        return method


def is_client(kind):
    """A class of the packages' that does something, unlike their models and streams."""
    return (
        kind.__module__.startswith(PACKAGES)
        and not issubclass(kind, BaseModel | Enum | Iterator | AsyncIterator)
        and not dataclasses.is_dataclass(kind)
        and bool(members(kind))
    )


def members(kind):
    return {
        name
        for name, member in inspect.getmembers(kind)
        if not name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property))
    }


def exported_clients(package):
    exports = (getattr(package, name) for name in package.__all__)
    return {kind for kind in exports if inspect.isclass(kind) and is_client(kind)}
