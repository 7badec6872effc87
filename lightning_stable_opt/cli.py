"""The command line: `lightning-stable-opt check FILE` and `lightning-stable-opt plot LOGDIR`."""

import argparse
import csv
import io
import re
import sys
import warnings
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

from lightning_stable_opt.config import ConfigError, load_config
from lightning_stable_opt.config.check import PRECISIONS, STRATEGIES, describe_memory, summarise
from lightning_stable_opt.optim.stableadamw import SPIKE_RMS
from lightning_stable_opt.plot.logs import PlotError, latest_run


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. The status is 0 for success, 1 for bad input and 2 for bad usage."""
    parser = _parser()
    arguments, extra = parser.parse_known_args(argv)
    # Before Python 3.12, argparse takes no more positional arguments once an option has come between.
    if extra and (not hasattr(arguments, "overrides") or any(word.startswith("-") for word in extra)):
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    if extra:
        arguments.overrides += extra
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file may hold what the locale cannot print.
    try:
        arguments.run(arguments)
    except (ConfigError, PlotError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lightning-stable-opt")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "Print what a configuration resolves to, and its learning rate at a few points."
    check = commands.add_parser("check", help=about, description=about)
    check.add_argument("file", help="a YAML file with an 'optimizer' section")
    check.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="as in optimizer.lr=1")
    check.add_argument("--steps", type=_count, metavar="N", help="optimizer steps that the Trainer takes")
    check.add_argument("--steps-per-epoch", type=_count, metavar="N", help="optimizer steps in one epoch")
    check.add_argument("--parameters", type=_count, metavar="N", help="also print memory; as in 124M or 7B")
    check.add_argument("--precision", choices=PRECISIONS, metavar="NAME", help="the Trainer's: %(choices)s")
    check.add_argument("--devices", type=_count, metavar="N", help="in all; default: 1")
    check.add_argument("--strategy", choices=STRATEGIES, help="for several devices; default: ddp")
    check.add_argument("--largest", type=_count, metavar="N", help="elements in the largest tensor or unit")
    check.set_defaults(run=_check, refuse=check.error)

    about = "Draw a run's loss, gradient norms, updates and layers, and mark its spikes."
    draw = commands.add_parser("plot", help=about, description=about)
    draw.add_argument("logdir", help="a folder with CSV or TensorBoard logs; of several runs, the latest")
    draw.add_argument("--output", default="gradient_norms.png", metavar="FILE", help="default: %(default)s")
    about = "the dashed line in the panel of the update RMS; default: %(default)s"
    draw.add_argument("--spike-threshold", type=float, default=SPIKE_RMS, metavar="RMS", help=about)
    draw.set_defaults(run=_plot)
    return parser


def _count(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:E\d\d?)?)([KMBT]?)", re.sub("[_,](?=\\d{3})", "", text.upper()))
    count = Fraction(match[1]) * 1000 ** " KMBT".index(match[2] or " ") if match else 0
    if not 1 <= count < 10**18 or (count % 1 and count < 1000):  # 1.5 is no count, but 1.2345K may be one.
        raise argparse.ArgumentTypeError(f"expected a count such as 350000, 124M or 1.5B, not {text!r}")
    return round(count)


def _check(arguments: argparse.Namespace) -> None:
    names = ("parameters", "precision", "devices", "strategy", "largest")
    setup = {name: value for name in names if (value := getattr(arguments, name))}
    if setup and not arguments.parameters:
        arguments.refuse(f"--{next(iter(setup))} needs --parameters")
    if arguments.largest and arguments.largest > arguments.parameters:
        arguments.refuse("--largest cannot be more than --parameters")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        config = load_config(arguments.file, arguments.overrides)
        if "harmless_hooks" in config.gradient_release.arguments:
            # Only the callback knows the names, and importing Lightning for it takes seconds.
            from lightning_stable_opt.plugin.mixin.module import callbacks_to_add

            callbacks_to_add(config, None, [])
        print(summarise(config, arguments.steps, arguments.steps_per_epoch))
        if setup:
            print(f"\n{describe_memory(config, **setup)}")
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print(f"warning: {message}", file=sys.stderr)


def _plot(arguments: argparse.Namespace) -> None:
    logdir, output = Path(arguments.logdir), Path(arguments.output)
    try:
        run = latest_run(logdir)
        from lightning_stable_opt.plot.figure import draw
    except ImportError as error:
        remedy = "Install this package's plot extra, or: pip install matplotlib tensorboard"
        raise PlotError(f"drawing {logdir} needs another package ({error}). {remedy}") from error
    except (OSError, csv.Error) as error:
        raise PlotError(f"cannot read {logdir}: {error}") from error
    figure = draw(run, arguments.spike_threshold)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output, dpi=110, format=output.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise PlotError(f"cannot write {output}: {error}") from error
    print(f"Drew {run.folder} to {arguments.output}")
