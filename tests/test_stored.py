"""Pickles made by version 0.1.0 still open, and give the values that they gave then."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

FOLDER = Path(__file__).parent / "stored"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("again", [False, True], ids=["as stored", "saved again"])
@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.glob("*.pickle")))
def test_a_stored_pickle_gives_what_it_gave(name, again):
    stored = pickle.loads((FOLDER / name).read_bytes())
    stored = pickle.loads(pickle.dumps(stored)) if again else stored
    for expression, expected in EXPECTED[name].items():
        found = eval(expression, {"stored": stored, "np": np, "pd": pd})
        assert_allclose(np.asarray(found, float), expected, rtol=1e-10, err_msg=expression)
