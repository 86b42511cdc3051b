"""Builds, tests, sanitizes and times dwconv3d on a GPU, and writes one report folder.

It uses this interpreter's own torch and needs no network. The most valuable results come first, and
a failing step does not stop the rest. Several calls may fill one folder, a part each.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MINUTES = "{minutes}"  # In a command: the time that it should plan for.
PARTS = (1, 2, 3)
# The commonest layer, the two that tensor cores are for, and a strided one.
HEADLINE = [
    "16x54x16x56x56 k3",
    "2x64x64x64x64 k5 bias",
    "2x48x48x48x48 k7 bias",
    "16x108x16x56x56 k3 s1x2x2",
]
FAILURES_SHOWN = 10

FIND_GPU = """
import sys, torch
print("Python", sys.version.split()[0], "| torch", torch.__version__)
if not torch.cuda.is_available():
    sys.exit("torch sees no GPU")
print(torch.cuda.get_device_properties(0))
"""


@dataclass(frozen=True)
class Step:
    """`share` weighs the step's part of the time that is left. A step without one has no limit,
    and runs in every part."""

    name: str
    command: list[str]
    part: int = 1
    share: float | None = None
    environment: dict[str, str] = field(default_factory=dict)


def has_module(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def find_sanitizer() -> str:
    """It may lie beside an nvcc that is not on PATH."""
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    path = os.pathsep.join([os.environ["PATH"], f"{home}/bin", f"{home}/compute-sanitizer"])
    return shutil.which("compute-sanitizer", path=path) or "compute-sanitizer"


def make_steps(report: Path, rehearse: bool = False) -> list[Step]:
    """A rehearsal leaves out what needs a GPU, and runs the rest on the CPU."""
    python = [sys.executable, "-m"]
    marks = "not gpu and not slow" if rehearse else "gpu and not slow"
    pytest = [
        *python,
        "pytest",
        "-qq",
        "--tb=short",
        "-p",
        "benchmarks.pytest_progress",
        "-m",
        marks,
    ]
    tests = [*pytest, "--continue-on-collection-errors", "tests/operators", "tests/api"]
    tests += ["tests/project/test_benchmarks.py"]
    tests += ["-k", "not emulator and not march"] if rehearse else ["tests/cuda"]
    if has_module("xdist"):  # One worker a file keeps the tests of huge tensors apart.
        tests += ["-n", "4", "--dist", "loadfile"]
    if not has_module("hypothesis"):
        tests += ["--ignore", "tests/operators/test_properties.py"]
    # Small cases seldom choose tensor cores, so every plan runs too.
    small = [*pytest, "tests/cuda/test_instances.py", "tests/operators/test_values.py"]
    small += ["-k", "exact and (bfloat16 or float32)"]
    sanitizer = [find_sanitizer(), "--error-exitcode", "1", "--print-limit", "20"]
    # Our kernels alone: torch's are many, and it makes driver calls that it expects to fail.
    sanitizer += ["--kernel-name", "kns=dwconv3d", "--report-api-errors", "no"]
    few_threads = {"OMP_NUM_THREADS": "2"}
    # Inside the allocator's large blocks, an overrun would look like a legal access.
    exact_blocks = few_threads | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}

    def sanitized(tool: str, part: int) -> Step:
        return Step(tool, [*sanitizer, "--tool", tool, *small], part, 1, exact_blocks)

    def bench(name: str, part: int, share: float, mode: str, *options: str) -> Step:
        command = [*python, "benchmarks", mode, "--device", "cpu" if rehearse else "cuda"]
        command += ["--json", str(report / f"{name}.json"), *options]
        return Step(name, [*command, "--minutes", MINUTES], part, share)

    shapes = ["1x8x8x16x16 k3", "1x4x8x16x16 k5 bias"] if rehearse else HEADLINE
    headline = ["--dtype", "bfloat16", "--layout", "NCDHW", "--shape", *shapes]
    chart = ["--chart", str(report / "layers.png")] if has_module("matplotlib") else []
    build = [sys.executable, "setup.py", "build_ext", "--inplace"]
    steps = [
        Step("gpu", [sys.executable, "-c", FIND_GPU]),
        # Containers often list every architecture, and each would cost minutes.
        Step("build", build, environment={"TORCH_CUDA_ARCH_LIST": "9.0" if rehearse else ""}),
        Step("check", [*python, "dwconv3d", "check"], 1, 3),
        bench("headline", 1, 2, "layers", *headline),
        sanitized("memcheck", 1),
        Step("tests", tests, 2, 2, few_threads),
        sanitized("racecheck", 2),
        sanitized("synccheck", 2),
        bench("layers", 3, 2, "layers", *chart),
        bench("overhead", 3, 0.3, "overhead"),
        bench("plans", 3, 1.5, "plans", "--all", "--seconds", "0.001"),
    ]
    needs_gpu = ("gpu", "memcheck", "racecheck", "synccheck", "plans")
    return [step for step in steps if not (rehearse and step.name in needs_gpu)]


def execute(step: Step, log_path: Path, limit: float | None) -> int | None:
    """Its exit status; None if it ran out of time."""
    planned = f"{0.7 * (limit or 0) / 60:.4f}"  # The rest is for start-up and the last layer.
    command = [word.replace(MINUTES, planned) for word in step.command]
    with log_path.open("w") as log:
        print(f"=== {shlex.join(command)}", file=log, flush=True)
        try:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **step.environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            print(f"FAILED to start: {error}", file=log)
            return 127
        try:
            return process.wait(limit)
        except subprocess.TimeoutExpired:
            return None
        finally:  # Its workers would otherwise keep the GPU from the next step.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def judge(status: int | None, log: str) -> list[str]:
    """A verdict, and lines that explain it. A step writes [n/m] as it starts its n-th piece."""
    signs = (
        r"^(?:FAILED .*|MISMATCH .*|.*NOT CHECKED.*|    ! ours.*|=+ (?:Invalid|Error|Barrier).*)"
    )
    failures = list(
        dict.fromkeys(line.split(" - ")[0].strip() for line in re.findall(signs, log, re.M))
    )
    marks = re.findall(r"^\[(\d+)/(\d+)\]", log, re.M)
    started, total = map(int, marks[-1]) if marks else (0, 0)
    done = started - (status is None)
    cut = f"partial, {done} of {total}" if done < total and marks else ""
    if status is None and not marks:
        cut = "partial, still starting"
    lines = failures[:FAILURES_SHOWN] or log.splitlines()[-1:]
    if len(failures) > FAILURES_SHOWN:
        lines.append(f"and {len(failures) - FAILURES_SHOWN} more")
    if failures or status:
        return [f"FAILED ({cut})" if cut else "FAILED", *lines]
    return [cut or "passed", *lines]


def run_steps(steps: Sequence[Step], report: Path, minutes: float) -> dict[str, list[str]]:
    """Returns each step's verdict, with those that earlier calls left in the folder."""
    report.mkdir(parents=True, exist_ok=True)
    state = report / "summary.json"
    verdicts: dict[str, list[str]] = json.loads(state.read_text()) if state.exists() else {}
    deadline = time.monotonic() + 60 * minutes
    for index, step in enumerate(steps):
        start, limit = time.monotonic(), None
        if step.share is not None:
            limit = max(deadline - start, 1) * step.share / sum(s.share or 0 for s in steps[index:])
        print(f"{step.name:<10}", end="", flush=True)
        log = report / f"{step.name}.log"
        verdict, *lines = judge(execute(step, log, limit), log.read_text(errors="replace"))
        verdicts[step.name] = [
            verdict,
            f"{time.monotonic() - start:.0f} s",
            *(x[:150] for x in lines),
        ]
        print("\n    ".join(verdicts[step.name]), flush=True)
        state.write_text(json.dumps(verdicts, indent=1))
        text = "".join(f"{name:<10}" + "\n    ".join(v) + "\n" for name, v in verdicts.items())
        (report / "summary.txt").write_text(text)
    return verdicts


def conclude(names: Sequence[str], verdicts: dict[str, list[str]]) -> tuple[str, int]:
    """A last line, and an exit status."""
    kinds = [verdicts[name][0] if name in verdicts else "not run" for name in names]
    if failed := [n for n, kind in zip(names, kinds, strict=True) if kind.startswith("FAILED")]:
        return f"FAILED: {', '.join(failed)}", 1
    if (passed := kinds.count("passed")) < len(names):
        return f"partial, {passed} of {len(names)} steps ran to their end; nothing failed", 2
    return "Every step passed", 0


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "reports/gpu-check", metavar="FOLDER")
    parser.add_argument("--minutes", type=float, default=9.5, help="default: %(default)s")
    parser.add_argument("--part", type=int, choices=PARTS, help="give the whole time to one part")
    names = [step.name for step in make_steps(ROOT)]
    parser.add_argument("--steps", nargs="+", choices=names, default=names, help="default: all")
    parser.add_argument("--rehearse", action="store_true", help="run what needs no GPU, on the CPU")
    options = parser.parse_args()
    report = options.report.resolve()
    steps = [
        step
        for step in make_steps(report, options.rehearse)
        if step.name in options.steps and (options.part in (None, step.part) or step.share is None)
    ]
    if options.part in (None, PARTS[0]) and options.steps == names:
        (report / "summary.json").unlink(missing_ok=True)
    verdicts = run_steps(steps, report, options.minutes)
    conclusion, status = conclude([step.name for step in steps], verdicts)
    missing = ", ".join(name for name in names if name not in verdicts)
    print(
        f"{conclusion}.", *[f"Not run: {missing}."] * bool(missing), f"The report is in {report}."
    )
    return status


if __name__ == "__main__":
    sys.exit(main())
