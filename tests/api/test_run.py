"""`python -m dwconv3d run`."""

import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

import dwconv3d
from tests.api.twins import run_python

pytestmark = pytest.mark.ci

CONVOLVE = """
import torch
def convolve(groups=4):
    torch.set_num_threads(1)
    torch.conv3d(torch.ones(1, 4, 3, 3, 3), torch.ones(4, 4 // groups, 3, 3, 3), groups=groups)
"""
FACTS = "import sys; print(sys.argv, sys.path[0], __name__, __file__, __package__, sorted(dir()))\n"
NONE = "dwconv3d: took no calls: no process imported torch, or none could import dwconv3d\n"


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
    assert ours.stderr == plain.stderr + NONE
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
import multiprocessing, subprocess, sys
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
    subprocess.run([sys.executable, "-c", "import train; train.convolve()"], cwd=sys.path[0])
"""
    )
    done = run_python("-m", "dwconv3d", "run", tmp_path / "train.py")
    assert (done.returncode, done.stderr) == (0, count(5, 0))


def test_the_program_imports_torch_itself_and_keeps_pythons_options(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, sys\n"
        "print([m for m in sys.modules if 'torch' in m or 'dwconv3d' in m], __debug__)\n"
        "os.environ['OMP_NUM_THREADS'] = '1'\n"
        "import torch\n"
        "print(torch.get_num_threads())\n"
    )
    done = run_python("-Om", "dwconv3d", "run", tmp_path / "train.py", OMP_NUM_THREADS="2")
    assert done.stdout == "[] False\n1\n", done.stderr


def test_a_command_on_the_path_needs_no_path_to_the_package(tmp_path):
    (tmp_path / "train").write_text(f"#!{sys.executable}\n{CONVOLVE}convolve()")
    (tmp_path / "train").chmod(0o755)
    path = f"{tmp_path}:{os.defpath}"
    for command in (
        ["train"],
        ["sh", "-c", f"cd {tmp_path} && PYTHONPATH=${{PYTHONPATH##*:}} train"],
    ):
        done = run_python("-m", "dwconv3d", "run", *command, PATH=path)
        assert (done.returncode, done.stderr) == (0, count(1, 0))


@pytest.mark.parametrize("first", ["torch", "dwconv3d"])
@pytest.mark.parametrize("setting", ["", "0", "1"])
def test_the_variable_switches_on_as_torch_is_imported(first, setting):
    program = f"import sys, {first}; d = sys.modules.get('dwconv3d')"
    program += "; print(bool(d and d.is_enabled()))"
    done = run_python("-c", program, DWCONV3D_ENABLE=setting)
    assert (done.stdout, done.stderr) == (f"{setting == '1'}\n", "")


def test_what_would_leave_it_off_is_refused():
    assert (
        "must be 0 or 1, got 'yes'"
        in run_python("-c", "import torch", DWCONV3D_ENABLE="yes").stderr
    )
    done = run_python("-m", "dwconv3d", "run", "true", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert done.returncode == 2
    assert "TORCH_DEVICE_BACKEND_AUTOLOAD" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_reaches_the_program(tmp_path, number):
    script = "trap 'exit 7' TERM INT; echo ready; while sleep 0.1; do :; done"
    command = [sys.executable, "-m", "dwconv3d", "run", "sh", "-c", script]
    options = {
        "cwd": Path(dwconv3d.__file__).parents[1],
        "env": os.environ | {"TMPDIR": str(tmp_path)},
        # A shell's background jobs ignore SIGINT, and so would their children.
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(number)
        assert process.communicate(timeout=60)[0] == b""
    assert process.returncode == (-number if number == signal.SIGKILL else 7)


COUNT_SIGNALS = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
while print(flush=True) or signal.sigwait([signal.SIGTERM, signal.SIGUSR1]) == signal.SIGTERM:
    print("stopping", end="")
"""


def test_a_signal_to_the_whole_job_reaches_the_program_once():
    command = [sys.executable, "-m", "dwconv3d", "run", sys.executable, "-c", COUNT_SIGNALS]
    options = {"cwd": Path(dwconv3d.__file__).parents[1], "start_new_session": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        assert process.stdout.readline() == b"\n"
        process.send_signal(signal.SIGSTOP)  # so that a second signal could not merge with it
        os.killpg(process.pid, signal.SIGTERM)
        assert process.stdout.readline() == b"stopping\n"
        process.send_signal(signal.SIGCONT)
        time.sleep(0.5)
        process.send_signal(signal.SIGUSR1)
        assert process.communicate(timeout=60)[0] == b""


# Each rank makes one forward and one backward call.
RANK = """
import torch
layer, x = torch.nn.Conv3d(4, 4, 3, groups=4), torch.ones(2, 4, 3, 3, 3)
"""
LIGHTNING = """
import lightning
class Model(lightning.LightningModule):
    def training_step(self, batch):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)
model = Model()
model.layer = layer
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=1, **quiet)
trainer.fit(model, torch.utils.data.DataLoader(x))
"""
ACCELERATE = """
import accelerate
accelerator = accelerate.Accelerator(cpu=True)
assert accelerator.num_processes == 2
accelerator.backward(accelerator.prepare(layer)(x).sum())
"""
TORCHRUN = [
    "--nproc-per-node=2",
    "--local-addr=127.0.0.1",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
]
RUN = ["-m", "dwconv3d", "run"]


def launch(tmp_path, program, *command):
    (tmp_path / "train.py").write_text(RANK + program)
    path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    done = run_python(*command, tmp_path / "train.py", PATH=path, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    return [line + "\n" for line in re.findall("dwconv3d: took.*?PyTorch", done.stderr)]


@pytest.mark.parametrize(
    ("command", "lines"),
    [
        ([*RUN, "torchrun", *TORCHRUN], [count(4, 0)]),
        (["-m", "torch.distributed.run", *TORCHRUN, *RUN], [count(2, 0)] * 2),
        ([*RUN, "torchrun", *TORCHRUN, *RUN], [count(4, 0)]),
    ],
    ids=["after", "before", "both"],
)
def test_torchrun(tmp_path, command, lines):
    assert launch(tmp_path, "layer(x).sum().backward()", *command) == lines


def test_lightning(tmp_path):
    pytest.importorskip("lightning")
    assert launch(tmp_path, LIGHTNING, *RUN) == [count(4, 0)]


def test_accelerate(tmp_path):
    pytest.importorskip("accelerate")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    # That flag has it start torchrun, on CPUs as well.
    options = ["--multi_gpu", "--num_processes=2", "--main_process_port", port]
    assert launch(tmp_path, ACCELERATE, *RUN, "accelerate", "launch", *options) == [count(4, 0)]
