"""A process for calls that may crash or hang, which is replaced when one does."""

import contextlib
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import TypeVar, cast

import torch

from benchmarks import machine

T = TypeVar("T")


def _serve(connection: Connection, threads: int) -> None:
    torch.set_num_threads(threads)
    machine.keep_freed_memory()
    connection.send(None)
    while True:
        function, arguments = connection.recv()
        connection.send(function(*arguments))


class Worker:
    """Runs with as many threads as this process has."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, torch.get_num_threads()))
        # A process inherits the cores of the thread that starts it.
        with far_end, ThreadPoolExecutor(1, initializer=machine.unbind_thread) as starter:
            starter.submit(self._process.start).result()
        self._connection.recv()  # Else its imports would compete with what the caller times next.

    def call(self, function: Callable[..., T], *arguments: object, seconds: float) -> T | None:
        """None if the process died, or gave no answer within `seconds`."""
        with contextlib.suppress(EOFError, ConnectionError):
            self._connection.send((function, arguments))
            if self._connection.poll(seconds):
                return cast(T, self._connection.recv())
        self.close()
        self._start()
        return None

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()
