import pytest

import averaging
from training import succeed


@pytest.mark.parametrize("trouble", ["none", "out of memory", "reentrant", "changing heads"])
def test_two_ranks_get_the_weights_of_one(tmp_path, trouble):
    (alone,) = succeed(1, tmp_path, averaging.train, tmp_path / "alone", "none", trouble)
    for output in succeed(2, tmp_path, averaging.train, tmp_path / "two", trouble, trouble):
        found, expected = (eval(text.splitlines()[-1]) for text in (output, alone))
        assert found["weights"] == pytest.approx(expected["weights"], abs=1e-5)
        # With nothing in the way, buckets leave during the pass, and each leaves once.
        assert found["early"] > 0
        assert (found["repeats"] == 0) == (trouble == "none")
