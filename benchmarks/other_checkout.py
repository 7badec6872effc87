"""Another checkout's package, to be timed beside this one in the same run."""

import hashlib
import importlib
import sys
from pathlib import Path

PACKAGE, RENAMED = "lightning_stable_opt", "other_stable_opt"
COPIES = Path(__file__).resolve().parent.parent / "build" / "other_checkouts"


def add_argument(parser):
    def checkout(text):
        if not (Path(text) / PACKAGE).is_dir():
            parser.error(f"--against needs a checkout of this project, and {text} has no {PACKAGE}/")
        return Path(text).resolve()

    parser.add_argument("--against", type=checkout, metavar="PATH", help="also time that checkout's code")


def load(checkout):
    """Import a renamed copy, since two packages of one name would share modules and Numba's symbols.

    The copy is kept, and with it Numba's cache.
    """
    sources = {
        path.relative_to(checkout / PACKAGE): path.read_bytes().replace(PACKAGE.encode(), RENAMED.encode())
        for path in sorted((checkout / PACKAGE).rglob("*.py"))
    }
    folder = COPIES / hashlib.sha256(repr(sources).encode()).hexdigest()[:16]
    for name, source in sources.items():
        if not (copy := folder / RENAMED / name).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(source)
    sys.path.append(str(folder))
    return importlib.import_module(RENAMED)
