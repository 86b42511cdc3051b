"""`python -m dwconv3d run`."""

import signal

import pytest

from tests.api.twins import run_python

CONVOLVE = """
import torch
def convolve(groups=4):
    torch.set_num_threads(1)
    torch.conv3d(torch.ones(1, 4, 3, 3, 3), torch.ones(4, 4 // groups, 3, 3, 3), groups=groups)
"""
FACTS = "import sys; print(sys.argv, sys.path[0], __name__, __file__, __package__, sorted(dir()))\n"


def count(taken, left):
    return f"dwconv3d: took {taken} convolution calls, and left {left} to PyTorch\n"


@pytest.mark.parametrize(
    ("command", "ending"),
    [
        (["tool/__main__.py", "-m", "--help", "a b"], "sys.exit(3)"),
        (["-m", "tool", "-h"], "sys.exit('no data')"),
        (["tool"], "import atexit; atexit.register(print, 'last', file=sys.stderr)"),
        (["tool/__main__.py"], "def fail():\n    raise KeyError(1)\nfail()"),
        (["tool/__main__.py"], "def fail(:"),
        (["tool/__main__.py"], "raise KeyboardInterrupt"),
    ],
)
def test_a_program_runs_as_under_python(tmp_path, monkeypatch, command, ending):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool/__init__.py").touch()
    (tmp_path / "tool/__main__.py").write_text(FACTS + ending)
    plain, ours = run_python(*command), run_python("-m", "dwconv3d", "run", *command)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert ours.stderr == plain.stderr + count(0, 0)
    assert plain.returncode in (0, 1, 3, -signal.SIGINT)


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ([], 2, "name a program"),
        (["-m"], 2, "name a program"),
        (["absent.py"], 2, "can't open"),
        (["-m", "absent"], 1, "No module named absent"),
    ],
)
def test_a_missing_program_is_refused(command, status, words):
    done = run_python("-m", "dwconv3d", "run", *command)
    assert done.returncode == status
    assert words in done.stderr
    assert "Traceback" not in done.stderr


def test_children_and_grandchildren_are_routed_and_counted(tmp_path):
    (tmp_path / "train.py").write_text(
        CONVOLVE
        + """
import multiprocessing
def start(method, target, *arguments):
    process = multiprocessing.get_context(method).Process(target=target, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0
if __name__ == "__main__":
    convolve()
    convolve(groups=1)
    start("fork", convolve)
    start("forkserver", convolve)
    start("spawn", start, "spawn", convolve)
"""
    )
    done = run_python("-m", "dwconv3d", "run", tmp_path / "train.py")
    assert (done.returncode, done.stderr) == (0, count(4, 1))


def test_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(CONVOLVE + "convolve()")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = run_python(*torchrun, "-m", "dwconv3d", "run", tmp_path / "train.py")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(count(1, 0).strip()) == 2
