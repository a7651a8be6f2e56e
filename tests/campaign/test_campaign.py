"""Whole jobs under seeded trouble.

Each ends with the right result or a clear error, loses nothing, and leaves nothing running.
"""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from campaign.case import GOOD, ROUND, plan
from support import KEYS, TESTS

SEEDS, AT_ONCE = 5000, 20


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    command = [sys.executable, "-m", "campaign.launcher", tmp_path_factory.mktemp("campaign")]
    variables = os.environ | {"PYTHONPATH": str(TESTS), "OPENBLAS_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=variables, stdin=-1, stdout=-1, text=True, bufsize=1) as own:
        yield own


def run_seeds(launcher, seeds):
    outcomes, failures = Counter(), []
    for seed in seeds:
        print(seed, file=launcher.stdin)
        outcome, log = json.loads(launcher.stdout.readline())
        if KEYS.secret_access_key in log or "renewed-secret" in log:
            outcome = "leaked"
        outcomes[outcome] += 1
        if outcome not in (*GOOD, "skipped"):
            failures.append(f"Seed {seed} {outcome}: {plan(seed)}\n{log[-8000:]}")
    print("OUTCOMES", json.dumps(outcomes))
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
    assert outcomes["untouched"] < outcomes.total() / 2


@pytest.mark.timeout(900)
def test_some_seeds(launcher):
    run_seeds(launcher, range(22))


@pytest.mark.campaign
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("first", range(0, SEEDS, AT_ONCE))
def test_seeds(first, launcher):
    run_seeds(launcher, range(first, first + AT_ONCE))


def test_a_round_has_each_workload_with_each_trouble():
    assert len({(workload, *troubles) for workload, troubles in map(plan, range(ROUND))}) == ROUND
