"""Reads compiled CUDA kernels with cuobjdump, which needs no GPU."""

import importlib.metadata
import operator
import os
import re
import subprocess
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

INSTRUCTION_BYTES = 16


@dataclass(frozen=True)
class Resources:
    registers: int
    local_bytes: int  # stack frame, spills included


def _cuobjdump(*arguments: str | Path) -> str:
    folders = [
        str(Path(str(file.locate())).parent)
        for tool in ("cuobjdump", "nvdisasm")
        for file in importlib.metadata.files(f"nvidia-cuda-{tool}") or []
        if file.name == tool
    ]
    path = os.pathsep.join([*folders, os.environ["PATH"]])
    return subprocess.check_output(
        ["cuobjdump", *arguments],
        env=os.environ | {"PATH": path},
        text=True,
        stderr=subprocess.PIPE,
    )


def resources(binary: Path, architecture: int) -> dict[str, Resources]:
    """Of every kernel, by symbol."""
    text = _cuobjdump("-res-usage", "-arch", f"sm_{architecture}", binary)
    found = re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", text)
    return {name: Resources(int(r), int(stack) + int(local)) for name, r, stack, local in found}


def main_loops(binary: Path, architecture: int, symbols: Iterable[str]) -> dict[str, Counter[str]]:
    """Opcode counts of each kernel's main loop."""
    wanted = set(symbols)
    # Naming a kernel costs about a second, which is several times its share of the whole.
    only = ["-fun", ",".join(wanted)] if len(wanted) < 40 else []
    text = _cuobjdump("-sass", "-arch", f"sm_{architecture}", *only, binary)
    _, *parts = re.split(r"Function : (\w+)", text)
    functions = zip(parts[::2], parts[1::2], strict=True)
    return {name: main_loop(code) for name, code in functions if name in wanted}


@dataclass(frozen=True)
class _Instruction:
    opcode: str
    target: int | None  # of a branch, as an index
    falls_through: bool


def _instructions(code: str) -> list[_Instruction]:
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z0-9_]+)([^;]*);", code)
    index_of = {int(line[0], 16): index for index, line in enumerate(lines)}
    found = []
    for _, guard, opcode, operands in lines:
        target = re.search(r"0x([0-9a-f]+)\s*$", operands) if opcode == "BRA" else None
        leaves = opcode in ("BRA", "EXIT") and not guard and "," not in operands
        found.append(_Instruction(opcode, target and index_of[int(target[1], 16)], not leaves))
    return found


def main_loop(code: str) -> Counter[str]:
    """One busy turn of the shortest loop that holds most of a kernel's multiplications.

    Of the paths through it, that is the one with the most multiplications, then the fewest loops
    further in, then the most accesses to memory. So every tap is active, and copies are unrolled.
    """
    instructions = _instructions(code)
    products = [int(each.opcode in ("FFMA", "HMMA")) for each in instructions]
    loops = [
        range(each.target, end + 1)
        for end, each in enumerate(instructions)
        if each.target is not None and each.target < end
    ]
    most = max((sum(products[loop.start : loop.stop]) for loop in loops), default=0)
    candidates = [loop for loop in loops if 3 * sum(products[loop.start : loop.stop]) > most]
    if not candidates:
        return Counter()
    loop = min(candidates, key=len)

    # From the end backwards: the score of the best path on from each instruction, and its next one.
    best: dict[int, tuple[tuple[int, ...], int]] = {loop.stop: ((0, 0, 0, 0), loop.stop)}
    for index in reversed(loop):
        each = instructions[index]
        ahead = [index + 1] if each.falls_through or index + 1 == loop.stop else []
        ahead += [each.target] if each.target is not None and each.target > index else []
        inner = each.target is not None and each.target <= index
        own = (products[index], -inner, int(each.opcode.startswith(("LDG", "LDS", "ST"))), -1)
        scores = [(tuple(map(operator.add, own, best[n][0])), n) for n in ahead if n in best]
        if scores:
            best[index] = max(scores)
    path = [loop.start]
    while (following := best[path[-1]][1]) < loop.stop:
        path.append(following)
    return Counter(instructions[index].opcode for index in path)
