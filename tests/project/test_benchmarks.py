"""The benchmark measures what it says, and refuses to time a wrong result."""

import contextlib
import dataclasses
import itertools
import json
import os
import signal
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import cliffs, contenders, gpu_check, machine, measure, steps
from benchmarks.__main__ import main, make_parser
from benchmarks.layer_times import scaled_down
from benchmarks.operands import LAYOUTS, draw, reference_for
from benchmarks.random_layers import random_layers
from benchmarks.worker import Worker
from tools.layers import PASSES, load_layers, parse_layer

SMALL = ["--device", "cpu", "--seconds", "0.0001", "--shape", "1x4x3x6x6 k3 s1x2x2 bias"]


@pytest.fixture(autouse=True)
def nominal_machine(monkeypatch):
    """Ceilings take seconds to measure, and allocator settings would outlive the test."""
    monkeypatch.setattr(machine, "bandwidth", lambda *_: 1e9)
    monkeypatch.setattr(machine, "fma_rate", lambda *_: 1e9)
    monkeypatch.setattr(machine, "set_allocator", lambda _: None)


def test_listed_layers_can_be_typed_and_have_stocks_output_shape():
    layers = load_layers()
    assert (len(layers), sum(layer.core for layer in layers)) == (134, 21)
    for layer in layers:
        typed = parse_layer(layer.spec)
        assert typed == dataclasses.replace(layer, model="custom", count=1, core=False)
        x, weight = (torch.empty(s, device="meta") for s in (typed.shape, typed.weight_shape))
        assert contenders.pytorch_conv(layer, x, weight, None).shape == layer.output_shape


def test_scaling_keeps_width_and_geometry_and_an_output():
    for layer in load_layers():
        small = scaled_down(layer)
        assert small.spec.split()[1:] == layer.spec.split()[1:]
        assert small.size[2] == layer.size[2]
        assert min(small.output_shape) >= 1
        assert small.macs < 2.5e9


@pytest.mark.parametrize("text", ["", "2x4x8x8", "2x4x8x8x8 k3x3", "2x4x8x8x8 s0", "1x1x2x2x2 p0"])
def test_a_mistyped_layer_is_refused(text):
    with pytest.raises(ValueError, match=r"got|no output"):
        parse_layer(text)


def test_compulsory_bytes_leave_out_what_no_window_meets():
    layer = parse_layer("1x1x1x1x16 k1x1x3 s1x1x8")  # Windows meet 0, 1, 7, 8 and 9.
    assert layer.compulsory_bytes("forward", 4) == 4 * (5 + 3 + 2)
    assert layer.compulsory_bytes("backward", 2) == 2 * (2 + 5 + 2 * 3 + 16)


def test_a_run_writes_its_table_summary_json_and_chart(tmp_path, capsys):
    assert main([*SMALL, "--json", f"{tmp_path}/a.json", "--chart", f"{tmp_path}/a.svg"])
    rows = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert len(rows) == 2 * 2 * 3
    for name in ("ours", "PyTorch NCDHW", "PyTorch NDHWC"):
        forward, backward, both = (row["measured"][name]["seconds"] for row in rows[:3])
        assert both == forward + backward > 0
    assert "backward NDHWC vs fastest peer" in capsys.readouterr().out
    assert (tmp_path / "a.svg").read_text().startswith("<?xml")


def test_a_wrong_result_fails_the_run_and_gets_no_time(monkeypatch, tmp_path):
    right = contenders.our_conv
    monkeypatch.setattr(contenders, "our_conv", lambda *arguments: right(*arguments) * 1.001)
    assert not main([*SMALL, "--dtype", "float32", "--json", f"{tmp_path}/a.json"])
    rows = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert {row["measured"]["ours"]["seconds"] for row in rows} == {None}


@pytest.fixture
def cudnn_on_the_cpu():
    """Puts stock CPU code behind cuDNN's operators, whose real schemas then check our calls."""

    def convolution(x, weight, padding, stride, dilation, groups, *_):
        return F.conv3d(x, weight, None, stride, padding, dilation, groups)

    def transposed(x, weight, padding, output_padding, stride, dilation, groups, *_):
        return F.conv_transpose3d(
            x, weight, None, stride, padding, output_padding, groups, dilation
        )

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cudnn_convolution", convolution, "CPU")
        library.impl("cudnn_convolution_transpose", transposed, "CPU")
        yield


@pytest.mark.usefixtures("cudnn_on_the_cpu")
@pytest.mark.parametrize(
    "text",
    [
        "2x3x5x6x8 k3 s1x2x3 bias",
        "2x3x5x6x8 k3x1x2 d2 p1x0x0 m2",
        "2x3x3x4x5 k3 s2 m2 transposed bias",
    ],
)
def test_the_gpu_contenders_compute_the_layer(real_device, text, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    layer = parse_layer(text)
    drawn = draw(layer, real_device)
    reference = reference_for(layer, drawn)
    for layout, pass_name in itertools.product(LAYOUTS, PASSES):
        mask = layer.mask(pass_name)
        wanted = {"y"} if mask is None else set(itertools.compress(contenders.GRADIENTS, mask))
        for contender in (
            contenders.our_operators(layout),
            contenders.pytorch_operators,
            contenders.native,
            contenders.cudnn,
        ):
            results = contender(layer, drawn.to("float32", layout), mask)()
            assert set(results) == wanted
            assert reference.error(results)[0] < 2e-5, (contender, layout, pass_name)


@pytest.mark.parametrize("eager", [False, True])
def test_on_a_gpu_the_peers_are_the_defaults_and_tuned_cudnn_in_both_layouts(eager):
    peers = measure.Settings(torch.device("cuda"), (), ("NCDHW",), (), 1, eager).peers_by_name
    kinds = {(peer.layout, peer.tuned) for name, peer in peers.items() if name != "native"}
    assert kinds == set(itertools.product(LAYOUTS, (False, True)))


@pytest.mark.gpu
def test_a_gpu_run_keeps_the_defaults_and_judges_by_the_fastest_peer(tmp_path):
    flags = torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32
    options = ["--dtype", "bfloat16", "--layout", "NCDHW", "--pass", "forward"]
    assert main(["--device", "cuda", *SMALL[2:], *options, "--json", f"{tmp_path}/a.json"])
    assert (torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32) == flags
    (row,) = json.loads((tmp_path / "a.json").read_text())["rows"]
    timed = {name for name, each in row["measured"].items() if each["seconds"]}
    assert timed == {"ours", "native", *(f"{a} {b}" for a in ("PyTorch", "tuned") for b in LAYOUTS)}


def test_the_overhead_mode_gives_ratios_and_stops_in_time(tmp_path, capsys):
    path = tmp_path / "a.json"
    assert main(["overhead", *SMALL[:4], "--minutes", "1e-9", "--json", str(path)])
    assert [row["ratio"] > 0 for row in json.loads(path.read_text())["rows"]] == [True, True]
    assert gpu_check.judge(0, capsys.readouterr().out)[0] == "partial, 1 of 4"


def test_random_layers_repeat_and_span_the_range():
    layers, again = (list(itertools.islice(random_layers(3), 1000)) for _ in range(2))
    assert layers == again
    assert all(parse_layer(layer.spec) == layer for layer in layers)
    assert max(layer.multiplier for layer in layers) > 900
    assert max(max(layer.kernel) for layer in layers) > 3000
    assert max(min(layer.kernel[1:]) for layer in layers) > 56
    assert {1, 2048} <= {layer.channels for layer in layers}


@pytest.mark.ci
def test_the_search_for_cliffs_reports_ratios_and_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(cliffs, "random_layers", lambda _: iter([parse_layer(SMALL[-1])]))
    monkeypatch.setattr(cliffs, "LEAST_SECONDS", 0)
    arguments = ["cliffs", *SMALL[:4], "--dtype", "float32"]
    assert main(arguments)
    assert "Of 2 passes" in capsys.readouterr().out
    right = contenders.our_conv
    monkeypatch.setattr(contenders, "our_conv", lambda *arguments: right(*arguments) * 1.001)
    assert not main(arguments)


@pytest.mark.ci
def test_the_search_for_cliffs_goes_on_after_stock_crashes(monkeypatch, capsys):
    class Crash:
        def __reduce__(self):
            monkeypatch.setattr(cliffs, "pytorch_seconds", pytorch_seconds)
            return os._exit, (1,)

    pytorch_seconds = cliffs.pytorch_seconds
    monkeypatch.setattr(cliffs, "pytorch_seconds", Crash())
    monkeypatch.setattr(cliffs, "random_layers", lambda _: iter([parse_layer(SMALL[-1])]))
    monkeypatch.setattr(cliffs, "LEAST_SECONDS", 0)
    assert main(["cliffs", *SMALL[:4], "--dtype", "float32"])
    printed = capsys.readouterr().out
    assert printed.count("crashed") == 1
    assert "Of 1 passes" in printed


@pytest.mark.ci
def test_a_worker_that_hangs_is_replaced():
    with contextlib.closing(Worker()) as worker:
        assert worker.call(signal.pause, seconds=0.1) is None
        assert worker.call(torch.get_num_threads, seconds=600) == torch.get_num_threads()


@pytest.mark.parametrize("routed", [False, True])
def test_whole_steps_agree_and_are_timed(monkeypatch, tmp_path, routed):
    tiny = steps.Model(lambda: nn.Conv3d(4, 4, 3, groups=4), (1, 4, 5, 5, 5), (), routed)
    monkeypatch.setitem(steps.MODELS, "tiny", tiny)
    assert main(["steps", "--device", "cpu", "--model", "tiny", "--json", f"{tmp_path}/a.json"])
    (row,) = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert row["errors"]["gradient"] < 1e-5
    assert min(row["ours"]["seconds"], row["PyTorch"]["seconds"]) > 0


def test_gpu_check_goes_on_after_each_kind_of_failure_and_adds_up_its_calls(tmp_path):
    Step = gpu_check.Step
    first = [
        Step("exits", [sys.executable, "-c", "raise SystemExit(3)"]),
        Step("absent", [str(tmp_path / "absent")]),
        Step("hangs", ["sleep", "60"], share=0.001),
        Step("works", ["echo", "figures"], share=1),
    ]
    gpu_check.run_steps(first, tmp_path, minutes=1)
    verdicts = gpu_check.run_steps([Step("stops", ["echo", "[2/5] a layer"])], tmp_path, minutes=1)
    assert {name: lines[0] for name, lines in verdicts.items()} == {
        "exits": "FAILED",
        "absent": "FAILED",
        "hangs": "partial, still starting",
        "works": "passed",
        "stops": "partial, 2 of 5",
    }
    assert "figures" in (tmp_path / "summary.txt").read_text()
    assert gpu_check.conclude(["works"], verdicts) == ("Every step passed", 0)
    assert gpu_check.conclude(["works", "stops"], verdicts)[1] == 2
    assert gpu_check.conclude(list(verdicts), verdicts) == ("FAILED: exits, absent", 1)


@pytest.mark.ci
@pytest.mark.parametrize("workers", [[], ["-n", "1"]])
def test_gpu_check_names_failures_although_the_tests_are_killed(tmp_path, workers):
    if workers:
        pytest.importorskip("xdist")
    (tmp_path / "test_four.py").write_text(
        "import os, signal, time, pytest\n"
        "ran = []\n"
        "@pytest.mark.parametrize('n', range(4))\n"
        "def test_it(n):\n"
        "    ran.append(n)\n"
        "    if len(ran) == 3:\n"
        "        time.sleep(2)\n"
        "        os.killpg(0, signal.SIGKILL)\n"
        "    assert len(ran) != 2\n"
    )
    command = [sys.executable, "-m", "pytest", "-qq", "-p", "benchmarks.pytest_progress", *workers]
    step = gpu_check.Step("tests", [*command, str(tmp_path / "test_four.py")])
    gpu_check.execute(step, tmp_path / "log", None)
    verdict, failure = gpu_check.judge(None, (tmp_path / "log").read_text())
    assert verdict == "FAILED (partial, 2 of 4)"
    assert "test_four.py::test_it[" in failure


def test_gpu_check_times_tensor_core_layers_early(tmp_path):
    steps = gpu_check.make_steps(tmp_path)
    assert [step.name for step in steps[:4]] == ["gpu", "build", "check", "headline"]
    assert {parse_layer(text).kernel[0] for text in gpu_check.HEADLINE} == {3, 5, 7}
    for step in steps:
        if step.command[1:3] == ["-m", "benchmarks"]:
            words = [word.replace(gpu_check.MINUTES, "1") for word in step.command[3:]]
            assert make_parser().parse_args(words).device == "cuda"


def test_padding_times_modes_and_chunks_beside_their_copies(tmp_path, monkeypatch):
    arguments = ["padding", *SMALL, "1x4x3x6x6 k3 p0", "--dtype", "float32"]
    assert main([*arguments, "--json", f"{tmp_path}/a.json"])
    rows = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert [row["pass"] for row in rows] == ["forward", "backward"] * 2 + ["chunk"] * 2
    assert all(row["replicate"] > 0 and row["F.pad"] > 0 for row in rows[:4])
    assert all(row["y and state"] > 0 and row["cat, pad, clone"] > 0 for row in rows[4:])
    monkeypatch.setattr(F, "pad", lambda x, sides, *_: torch.constant_pad_nd(x, sides))
    assert not main(arguments)
