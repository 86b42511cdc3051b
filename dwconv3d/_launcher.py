"""`python -m dwconv3d run`: runs a program as `python` would, with `enable()` in every process."""

import atexit
import builtins
import contextlib
import importlib.machinery
import importlib.util
import mmap
import multiprocessing.spawn
import os
import pkgutil
import shutil
import sys
import tempfile
from pathlib import Path
from types import CodeType, ModuleType, TracebackType
from typing import Any, NoReturn

from . import _routing

USAGE = "python -m dwconv3d run (SCRIPT | -m MODULE) [ARGUMENT ...]"

# Counting, across processes


def _count_in(folder: str) -> None:
    """In a mapped file, which is up to date however its process ends."""
    try:
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.truncate(16)
            counts: Any = memoryview(mmap.mmap(file.fileno(), 16)).cast("q")
    except OSError:  # The first process has ended, and nobody will ask.
        return
    _routing.count_in(counts)


def _print_counts(folder: str, owner: int) -> None:
    if os.getpid() != owner:
        return
    files = [path.read_bytes() for path in Path(folder).glob("*")]
    every = [memoryview(data).cast("q") for data in files if data]
    taken, left = (sum(counts[i] for counts in every) for i in (_routing.TAKEN, _routing.LEFT))
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError, ValueError):  # The program may have closed it.
        sys.stdout.flush()
    print(f"dwconv3d: took {taken} convolution calls, and left {left} to PyTorch", file=sys.stderr)


class _Invitation:
    """Calls `join` in the process that unpickles it, which has not got its parent's path yet."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __reduce__(self) -> tuple[Any, ...]:
        path = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})"
        return exec, (f"{path}; from {__name__} import join; join({self._folder!r})", {})


def join(folder: str) -> None:
    """Enables routing here, and in the processes that `multiprocessing` starts from here."""
    prepare = multiprocessing.spawn.get_preparation_data
    if getattr(prepare, "joined", False):
        return

    def prepare_child(name: str) -> dict[str, Any]:
        return prepare(name) | {"dwconv3d": _Invitation(folder)}

    prepare_child.joined = True  # type: ignore[attr-defined]
    multiprocessing.spawn.get_preparation_data = prepare_child
    os.register_at_fork(after_in_child=lambda: _count_in(folder))
    _count_in(folder)
    _routing.enable()


# Finding the program


def _refuse(message: str, status: int) -> NoReturn:
    print(f"python -m dwconv3d run: {message}", file=sys.stderr)
    sys.exit(status)


def _from_spec(spec: Any, name: str) -> tuple[ModuleType, CodeType]:
    code = spec and getattr(spec.loader, "get_code", lambda _: None)(spec.name)
    if code is None:
        _refuse(f"No module named {name}", 1)
    main = importlib.util.module_from_spec(spec)
    main.__name__ = "__main__"
    return main, code


def _find_module(name: str) -> tuple[ModuleType, CodeType]:
    try:
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            name += ".__main__"
            spec = importlib.util.find_spec(name)
    except (ImportError, ValueError) as error:
        _refuse(f"cannot find the module {name}: {error}", 1)
    return _from_spec(spec, name)


def _find_script(name: str) -> tuple[ModuleType, CodeType]:
    path = os.path.abspath(name)
    if (finder := pkgutil.get_importer(path)) is not None:  # a folder or a zip file
        sys.path[0] = path
        return _from_spec(finder.find_spec("__main__"), f"__main__ in {name}")
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        _refuse(f"can't open file {path!r}: {error.strerror}", 2)
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    main = ModuleType("__main__")
    vars(main)["__cached__"] = None
    main.__file__, main.__loader__ = path, importlib.machinery.SourceFileLoader("__main__", path)
    return main, compile(source, path, "exec", dont_inherit=True)


def _hide_our_frames() -> None:
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        rest = trace
        while rest is not None:
            if rest.tb_frame.f_globals is globals():
                trace = rest.tb_next
            rest = rest.tb_next
        report(kind, error.with_traceback(trace), trace)

    sys.excepthook = hook


def run(arguments: list[str]) -> None:
    is_module = arguments[:1] == ["-m"]
    if arguments[:1] in (["-h"], ["--help"]):
        print(f"usage: {USAGE}")
        return
    if len(arguments) <= is_module or arguments[is_module].startswith("-"):
        _refuse(f"name a program. Usage: {USAGE}", 2)
    name, *rest = arguments[is_module:]

    # Before a package's own code runs, and so that the count comes after its exit handlers.
    folder = tempfile.mkdtemp(prefix="dwconv3d-")
    atexit.register(_print_counts, folder, os.getpid())
    join(folder)
    sys.argv[:] = ["-m" if is_module else name, *rest]
    try:
        main, code = _find_module(name) if is_module else _find_script(name)
        if is_module:
            sys.argv[0] = main.__file__ or name
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.modules["__main__"] = main
        exec(code, vars(main))
    except BaseException:
        _hide_our_frames()
        raise
