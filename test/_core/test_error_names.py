import pickle
import traceback

import pytest

import fe


@pytest.mark.parametrize("name", [name for name in fe.__all__ if name.endswith("Error")])
def test_an_error_shows_and_travels_under_its_public_name(name):
    error = pickle.loads(pickle.dumps(getattr(fe, name)("why")))
    assert traceback.format_exception_only(error) == [f"fe.{name}: why\n"]
