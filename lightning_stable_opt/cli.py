"""The command line: `lightning-stable-opt check FILE` and `lightning-stable-opt plot LOGDIR`."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from lightning_stable_opt.config import ConfigError, load_config
from lightning_stable_opt.config.check import summarise
from lightning_stable_opt.optim.stableadamw import SPIKE_RMS
from lightning_stable_opt.plot import PlotError, plot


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
        return arguments.run(arguments)
    except (ConfigError, PlotError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lightning-stable-opt")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "Print what a configuration resolves to, and its learning rate at a few points."
    check = commands.add_parser("check", help=about, description=about)
    check.add_argument("file", help="a YAML file with an 'optimizer' section")
    check.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="as in optimizer.lr=1e-3"
    )
    check.add_argument("--steps", type=_positive, metavar="N", help="optimizer steps that the Trainer takes")
    check.add_argument("--steps-per-epoch", type=_positive, metavar="N", help="optimizer steps in one epoch")
    check.set_defaults(run=_check)

    about = "Draw a run's loss, gradient norms, update RMS or trust ratios, and layers."
    draw = commands.add_parser("plot", help=about, description=about)
    draw.add_argument("logdir", help="a folder with CSV or TensorBoard logs; of several runs, the latest")
    draw.add_argument("--output", default="gradient_norms.png", metavar="FILE", help="default: %(default)s")
    draw.add_argument(
        "--spike-threshold", type=float, default=SPIKE_RMS, metavar="RMS", help="default: %(default)s"
    )
    draw.set_defaults(run=_plot)
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 10**18:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def _check(arguments: argparse.Namespace) -> int:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        config = load_config(arguments.file, arguments.overrides)
        if "harmless_hooks" in config.gradient_release.arguments:
            # Only the callback knows the names, and importing Lightning for it takes seconds.
            from lightning_stable_opt.plugin.mixin import callbacks

            callbacks.wanted(config, None, [])
        print(summarise(config, arguments.steps, arguments.steps_per_epoch))
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print(f"warning: {message}", file=sys.stderr)
    return 0


def _plot(arguments: argparse.Namespace) -> int:
    run = plot(Path(arguments.logdir), Path(arguments.output), arguments.spike_threshold)
    print(f"Drew {run} to {arguments.output}")
    return 0
