"""Old places of classes, as pickles name them."""

import pickle
import pkgutil
import sys

import pytest

from lightning_stable_opt import _moved


@pytest.mark.parametrize(("old", "new"), _moved._PLACES.items())
def test_each_old_place_leads_to_the_new_one(old, new):
    """If the old module still exists, it must call `forward_names(__name__)`."""
    module, _, name = old.rpartition(".")
    assert pickle.loads(f"c{module}\n{name}\n.".encode()) is pkgutil.resolve_name(new)


def test_the_import_system_is_left_as_it_is():
    assert not [finder for finder in sys.meta_path if "lightning_stable_opt" in type(finder).__module__]
