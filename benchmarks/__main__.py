"""Measures dwconv3d beside PyTorch. Without a mode, `layers` runs."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from benchmarks import cliffs, layer_times, overhead, padding, plan_times, steps
from benchmarks.measure import Settings
from benchmarks.operands import DTYPES, LAYOUTS
from dwconv3d._operators.geometry import PADDING_MODES
from tools.layers import PASSES, Layer, load_layers, parse_layer

MODES = {
    "layers": layer_times,
    "plans": plan_times,
    "cliffs": cliffs,
    "padding": padding,
    "overhead": overhead,
    "steps": steps,
}


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be positive, got {text}")
        return value

    return number


def typed_layer(text: str) -> Layer:
    try:
        return parse_layer(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    subparsers = parser.add_subparsers(dest="mode")
    modes = {
        name: subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        for name, module in MODES.items()
    }

    def add(names: str, *flags: str, **options: object) -> None:
        for name in names.split():
            modes[name].add_argument(*flags, **options)  # type: ignore[arg-type]

    everywhere, by_layer = " ".join(MODES), "layers plans padding"
    add(everywhere, "--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
    add(everywhere, "--threads", type=positive(int), help="CPU threads; default: torch's")
    add(everywhere, "--json", type=Path, metavar="FILE", help="also write the figures here")
    add(by_layer, "--all", action="store_true", help="every listed layer, not just the core ones")
    add(by_layer, "--model", nargs="+", metavar="TEXT", help="every layer whose label has TEXT")
    add(
        by_layer,
        "--shape",
        nargs="+",
        type=typed_layer,
        metavar="LAYER",
        help='your own, such as "2x32x16x56x56 k3 s1x2x2 p1 d1 m1 transposed bias"',
    )
    add(by_layer, "--dtype", nargs="+", choices=DTYPES, default=["float32", "bfloat16"])
    add("cliffs", "--count", type=positive(int), default=200, help="default: %(default)s")
    add("cliffs", "--seed", type=int, default=0)
    add("cliffs", "--dtype", nargs="+", choices=DTYPES, default=list(DTYPES))
    timed = f"{by_layer} cliffs"
    add(timed, "--layout", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    add(
        "layers plans cliffs",
        "--pass",
        nargs="+",
        choices=PASSES,
        default=PASSES[:2],
        dest="passes",
    )
    add(f"{timed} overhead", "--minutes", type=positive(float), help="start nothing after this")
    add(
        f"{timed} overhead",
        "--seconds",
        type=positive(float),
        default=0.03,
        help="to spend on each timing (default: %(default)s)",
    )
    add(
        "layers",
        "--scale",
        type=positive(float),
        default=1.0,
        help="on a CPU, allow listed layers this many times the usual scaled-down size",
    )
    add("layers", "--eager", action="store_true", help="on a GPU, time eager calls, not graphs")
    add("layers", "--no-peers", action="store_true", help="time dwconv3d alone")
    add("layers", "--chart", type=Path, metavar="FILE", help="draw the speed-ups as .png or .svg")
    add("padding", "--padding-mode", choices=PADDING_MODES[1:], default="replicate")
    modes["padding"].set_defaults(passes=PASSES[:2])
    add("steps", "--model", nargs="+", choices=steps.MODELS, default=list(steps.MODELS))
    add("steps", "--dtype", nargs="+", choices=steps.AGREEMENT, default=["float32"])
    add("steps", "--layout", nargs="+", choices=LAYOUTS, default=["NCDHW"])
    add("steps", "--tuned", action="store_true", help="set cudnn.benchmark, for both sides")
    add("steps", "--batch", type=positive(int), help="default: a size that suits the device")
    add("steps", "--repeats", type=positive(int), default=3, help="timed steps of each side")
    return parser


def select_layers(options: argparse.Namespace) -> list[Layer]:
    listed = load_layers()
    if options.shape:
        return list(options.shape)
    if not options.model:
        return [layer for layer in listed if options.all or layer.core]
    texts = [text.lower() for text in options.model]
    chosen = [layer for layer in listed if any(text in layer.label.lower() for text in texts)]
    if not chosen:
        models = ", ".join(dict.fromkeys(layer.model for layer in listed))
        raise SystemExit(f"No layer matches {options.model}. The models are {models}.")
    return chosen


def main(arguments: Sequence[str]) -> bool:
    parser = make_parser()
    named = arguments and arguments[0] in (*MODES, "-h", "--help")
    options = parser.parse_args(arguments if named else ["layers", *arguments])
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: no GPU is visible")
    if options.mode == "plans" and device.type != "cuda":
        parser.error("plans needs a GPU")
    if options.threads:
        torch.set_num_threads(options.threads)
    os.environ["DWCONV3D_STRICT"] = "1"  # Timing PyTorch against itself would go unnoticed.

    if options.mode == "overhead":
        return overhead.run(device, options.seconds, options.minutes, options.json)
    if options.mode == "steps":
        torch.backends.cudnn.benchmark = options.tuned
        return steps.run(
            options.model,
            device,
            options.dtype,
            options.layout,
            batch=options.batch,
            repeats=options.repeats,
            json_path=options.json,
        )
    common = (
        device,
        tuple(options.dtype),
        tuple(options.layout),
        tuple(options.passes),
        options.seconds,
    )
    if options.mode == "cliffs":
        settings = Settings(*common, eager=True)
        return cliffs.run(options.count, options.seed, settings, options.minutes, options.json)
    if options.mode == "padding" and not (options.all or options.model):
        options.model = padding.MODELS
    layers = select_layers(options)
    if options.mode == "padding":
        return padding.run(
            layers, Settings(*common), options.padding_mode, options.minutes, options.json
        )
    if options.mode == "plans":
        return plan_times.run(layers, Settings(*common), options.minutes, options.json)
    if options.chart and options.no_peers:
        parser.error("--chart shows speed-ups, so it needs the peers")
    return layer_times.run(
        layers,
        Settings(*common, options.eager, not options.no_peers),
        scale=options.scale if device.type == "cpu" and not options.shape else None,
        minutes=options.minutes,
        json_path=options.json,
        chart_path=options.chart,
    )


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1:]) else 1)
