"""Fits the CUDA planner's cost model to the times in a file, and rewrites that card's table.

`python -m benchmarks plans --json FILE` writes such a file. A choice's loss is how much longer the
chosen plan takes than the fastest that was timed. It is reported for layers left out of the fit.
"""

import argparse
import json
import re
import textwrap
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

TABLES = Path(__file__).parents[1] / "csrc/cuda/plan/coefficients.h"
TABLE = re.compile(r"(?:    //.*\n)+    \{(\d+), \{\n((?:        .*\n)+)    \}\},\n")
FOLDS = 4
LEAST_LAYERS = 20
# Of a call's mean error, which changes no choice, the part that the fit ignores.
FORGIVEN = 0.8

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


class Times:
    """A file's plans, and their launches, as arrays."""

    def __init__(self, document: dict[str, Any]) -> None:
        self.terms: list[str] = document["terms"]
        self.calls = [
            call for call in document["calls"] if all(p["seconds"] for p in call["plans"])
        ]
        plans = [(i, plan) for i, call in enumerate(self.calls) for plan in call["plans"]]
        self.call_of = np.array([i for i, _ in plans])
        self.cycles = document["cycles_per_second"] * np.array([p["seconds"] for _, p in plans])
        self.counts = np.array([counts for _, plan in plans for counts in plan["counts"]])
        self.plan_of = np.repeat(np.arange(len(plans)), [len(p["counts"]) for _, p in plans])
        self.fold_of = np.array([zlib.crc32(call["layer"].encode()) % FOLDS for call in self.calls])
        resources = [term.partition(".")[0] for term in self.terms]
        self.by_resource = np.array(
            [[r == own for r in dict.fromkeys(resources)] for own in resources]
        )

    def estimates(self, coefficients: Floats) -> Floats:
        """Of each plan, by the formula of csrc/cuda/plan/model.cpp."""
        cycles = self.counts @ (self.by_resource * coefficients[:, None])
        squares = cycles[:, 1:] * cycles[:, 1:]
        launches = cycles[:, 0] + np.sqrt(np.sqrt((squares * squares).sum(1)))
        return np.bincount(self.plan_of, launches).astype(np.float64)

    def losses(self, coefficients: Floats) -> Floats:
        """Of each call."""
        firsts = np.flatnonzero(np.diff(self.call_of, prepend=-1))
        chosen = np.lexsort((self.estimates(coefficients), self.call_of))[firsts]
        return self.cycles[chosen] / np.minimum.reduceat(self.cycles, firsts) - 1

    def fit(self, start: Floats, free: Mask, calls: Mask) -> Floats:
        """Coefficients that are not `free` count as 0 here, and keep their value."""

        def coefficients(logs: Floats) -> Floats:
            values = np.zeros_like(start)
            values[free] = np.exp(logs[1:])
            return values

        def errors(logs: Floats) -> Floats:
            overhead = np.exp(logs[0])  # of timing a call, whatever its plan
            error = np.log((self.estimates(coefficients(logs)) + overhead) / self.cycles)
            means = np.bincount(self.call_of, error) / np.bincount(self.call_of)
            return (error - FORGIVEN * means[self.call_of])[calls[self.call_of]]

        logs = np.log([self.cycles.min() / 2, *start[free]])
        bounds = (logs - 8, logs + 8)
        found = least_squares(errors, logs, bounds=bounds, loss="soft_l1", f_scale=0.05, ftol=1e-4)
        return np.where(free, coefficients(found.x), start)

    def held_out_losses(self, start: Floats, free: Mask) -> Floats:
        losses = np.zeros(len(self.calls))
        for fold in range(FOLDS):
            left_out = self.fold_of == fold
            losses[left_out] = self.losses(self.fit(start, free, ~left_out))[left_out]
        return losses


def nearest_table(text: str, capability: int) -> dict[str, float]:
    table = min(TABLE.finditer(text), key=lambda found: abs(int(found[1]) - capability))
    return {term: float(value) for value, term in re.findall(r"(\S+), +// (\S+)", table[2])}


def with_table(text: str, capability: int, note: str, values: dict[str, float]) -> str:
    """In place of the table for that capability, or else before the others."""
    comment = textwrap.fill(note, 100, initial_indent="    // ", subsequent_indent="    // ")
    rows = "".join(f"        {f'{value:.3g},':<10} // {term}\n" for term, value in values.items())
    tables = {int(found[1]): found for found in TABLE.finditer(text)}
    first = next(iter(tables.values())).start()
    start, end = tables[capability].span() if capability in tables else (first, first)
    return f"{text[:start]}{comment}\n    {{{capability}, {{\n{rows}    }}}},\n{text[end:]}"


def refit(path: Path, tables: Path, ablate: bool = False) -> float:
    """Returns the mean loss."""
    document, text = json.loads(path.read_text()), tables.read_text()
    times, table = Times(document), nearest_table(text, document["capability"])
    if list(table) != times.terms:
        raise SystemExit(f"{path} has the counts of another version of the model; time them again")
    if (layers := len({call["layer"] for call in times.calls})) < LEAST_LAYERS:
        raise SystemExit(f"{path} has {layers} layers, and a fit needs {LEAST_LAYERS}")
    start = np.array(list(table.values()))
    free = np.count_nonzero(times.counts, axis=0) > 0
    fitted = times.fit(start, free, np.ones(len(times.calls), bool))
    losses = times.held_out_losses(fitted, free)

    print(f"{len(times.cycles)} plans of {len(times.calls)} calls. The greatest losses:")
    for i in np.argsort(-losses)[:10]:
        print(f"{losses[i]:7.0%}  {times.calls[i]['layer']}, {times.calls[i]['call']}")
    before = times.losses(start).mean()
    print(f"Mean loss: {before:.1%} before, {losses.mean():.1%} held out.")
    for term in np.flatnonzero(free) if ablate else ():
        others = np.arange(len(free)) != term
        without = times.held_out_losses(fitted * others, free & others).mean()
        print(f"{without:7.1%} without {times.terms[term]}", flush=True)

    if times.losses(fitted).mean() > before:
        print("The table stays, as the fit chooses worse plans.")
        return float(before)
    note = f"{document['source']}. The mean loss on held-out layers is {losses.mean():.1%}."
    values = dict(zip(times.terms, fitted.tolist(), strict=True))
    tables.write_text(with_table(text, document["capability"], note, values))
    return float(losses.mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.refit", description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("--ablate", action="store_true", help="also the loss without each term")
    options = parser.parse_args()
    refit(options.times, TABLES, options.ablate)
