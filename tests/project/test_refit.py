"""`make refit` has the planner's formula, and finds a card's coefficients from its times."""

import itertools
import json

import numpy as np
import pytest
import torch

from benchmarks import plan_times, refit
from tools.emulator import library
from tools.layers import load_layers

TABLES = refit.TABLES.read_text()
COEFFICIENTS = refit.nearest_table(TABLES, 90)


@pytest.fixture
def document(monkeypatch):
    """Of a card that takes just as long as the planner estimates."""
    monkeypatch.setenv("DWCONV3D_TENSOR_CORES", "1")
    calls = []
    for layer, last, name in itertools.product(
        load_layers()[::4], (False, True), ("forward", "backward")
    ):
        plans = library.plans(library.call_fields(layer, torch.bfloat16, last, layer.mask(name)))
        records = [plan_times.record(plan, plan.cycles / 1e9) for plan in plans[:6]]
        calls.append({"layer": layer.spec, "call": name, "plans": records})
    terms = list(plans[0].launches[0].counts)
    card = {"source": "A test", "capability": 86, "cycles_per_second": 1e9}
    return card | {"terms": terms, "calls": calls}


def test_the_formula_and_the_table_are_the_planners(document):
    times = refit.Times(document)
    assert times.terms == list(COEFFICIENTS)
    estimates = times.estimates(np.array(list(COEFFICIENTS.values())))
    np.testing.assert_allclose(estimates, times.cycles, rtol=1e-4)


def test_another_card_gets_a_table_of_its_own(document, tmp_path):
    other = COEFFICIENTS | {term: 4 * COEFFICIENTS[term] for term in ("issue.mmas", "dram.cycles")}
    times = refit.Times(document)
    seconds = iter(2e-6 + times.estimates(np.array(list(other.values()))) / 1e9)
    for call in document["calls"]:
        for plan in call["plans"]:
            plan["seconds"] = next(seconds)
    assert refit.Times(document).losses(np.array(list(COEFFICIENTS.values()))).mean() > 0.02

    path, tables = tmp_path / "times.json", tmp_path / "coefficients.h"
    path.write_text(json.dumps(document))
    tables.write_text(TABLES)
    for _ in range(2):
        assert refit.refit(path, tables) < 0.005
    text = tables.read_text()
    assert len(refit.TABLE.findall(text)) == len(refit.TABLE.findall(TABLES)) + 1
    assert refit.nearest_table(text, 90) == COEFFICIENTS
    assert refit.nearest_table(text, 86)["dram.cycles"] == pytest.approx(other["dram.cycles"], 0.05)


@pytest.mark.parametrize(
    ("field", "words"), [("terms", "another version"), ("calls", "has 2 layers, and a fit needs")]
)
def test_unfit_times_are_refused(document, tmp_path, field, words):
    del document[field][8:]
    path, tables = tmp_path / "times.json", tmp_path / "coefficients.h"
    path.write_text(json.dumps(document))
    tables.write_text(TABLES)
    with pytest.raises(SystemExit, match=words):
        refit.refit(path, tables)
    assert tables.read_text() == TABLES


@pytest.mark.gpu
def test_a_gpus_times_can_be_read(tmp_path):
    from benchmarks.__main__ import main

    path = tmp_path / "times.json"
    options = ["--dtype", "bfloat16", "--layout", "NCDHW", "--seconds", "1e-6", "--json", str(path)]
    assert main(["plans", "--shape", "1x4x3x8x8 k3", *options])
    times = refit.Times(json.loads(path.read_text()))
    assert times.terms == list(COEFFICIENTS)
    assert len(times.cycles) > len(times.calls) == 2
