"""The command line that the benchmarks share, and measuring one contender at a time."""

import argparse
import gc
import sys
import traceback

import torch


def parser(description):
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    result.add_argument("--width", type=int, default=512, help="of the transformer")
    result.add_argument("--depth", type=int, default=8, help="of the transformer")
    result.add_argument(
        "--one-by-one",
        action="store_true",
        help="measure each contender alone, in this process: for models that do not fit side by side",
    )
    return result


def fused_backend(device):
    """Named on a GPU, so that a broken Triton raises. "auto" would have torch's back end timed as ours."""
    return "triton" if torch.device(device).type == "cuda" else "auto"


class Attempts:
    """Goes on past a contender that fails. On leaving, it says what is missing, and fails if we did."""

    def __init__(self):
        self.notes, self.failed = {}, False

    def __enter__(self):
        gc.freeze()  # or each collection would search all of torch and Lightning
        return self

    def run(self, name, measure, peer=False):
        """The result of `measure`, or None."""
        gc.collect()  # a Trainer and its model refer to each other
        torch.cuda.empty_cache()
        try:
            return measure()
        except Exception as error:
            traceback.print_exc()
            self.failed |= not peer
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
            self.notes[name] = f"{'Left out' if peer else 'Failed'}: {name} ({cause})."
            return None

    def not_installed(self, package):
        self.notes[package] = f"Left out: {package} is not installed."

    def __exit__(self, error, *_):
        gc.unfreeze()
        for note in self.notes.values():
            print(f"\n{note}")
        if self.failed and error is None:
            sys.exit(1)
