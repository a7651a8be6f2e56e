"""Whole jobs under seeded trouble: the right result or a clear error, and nothing lost."""

import pytest

from campaign.case import plan, run_case
from campaign.troubles import NO_SMALL_DISK
from support import KEYS
from training import run_ranks

QUICK = range(0, 85, 6)


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("seed", "outage_s"),
    [
        *((seed, 1) for seed in QUICK),
        *(pytest.param(seed, 60, marks=pytest.mark.campaign) for seed in range(255)),
    ],
)
def test_seed(seed, outage_s, tmp_path):
    print(plan(seed))
    (code,), (output,) = run_ranks(1, tmp_path, run_case, seed, tmp_path, outage_s, limit_s=300)
    if code == NO_SMALL_DISK:
        pytest.skip("this machine does not let a process mount a small disk of its own")
    assert code == 0, output
    assert KEYS.secret_access_key not in output
    assert "renewed-secret" not in output
