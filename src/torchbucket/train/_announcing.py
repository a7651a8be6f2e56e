"""Telling others of a job while it trains: `run.json`, and the loggers. Only rank 0 does this."""

from __future__ import annotations

import contextlib
import hashlib
import json
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from torchbucket.train._changes import plain_setting
from torchbucket.train._state import RunState
from torchbucket.train._time_spent import TimeSpent
from torchbucket.train.reporting._loggers import Curve
from torchbucket.train.reporting._status import read_status, settings_in, telling_status


@contextlib.contextmanager
def announcing(
    run: RunState, spent: TimeSpent, facts: Mapping[str, Any], checkpoint_every_steps: int
) -> Iterator[None]:
    """`facts` are the entries of `run.json` that stay the same throughout the job."""
    checkpoints, first_step = run.checkpoints, run.position.step
    earlier = read_status(run.output, checkpoints.config) or {}
    if run.loggers.all or "curve" in earlier:
        facts = {**facts, "curve": _curve(run, earlier, checkpoint_every_steps)}

    def status() -> dict[str, Any]:
        job = {"first_step": first_step, "seconds": dict(spent.seconds)}
        return {"step": run.position.step, **facts, "job": job}

    with contextlib.ExitStack() as stack:
        stack.enter_context(
            telling_status(run.output, status, checkpoints.require_owner, checkpoints.config)
        )
        if run.loggers.all:
            name = run.output.rstrip("/").rpartition("/")[2]
            settings = json.loads(json.dumps(settings_in(facts), default=plain_setting))
            curve = Curve(facts["curve"]["id"], name, settings, facts["curve"]["reached"])
            stack.enter_context(run.loggers.started(curve, is_resume=bool(first_step)))
        yield


def _curve(run: RunState, earlier: Mapping[str, Any], every_steps: int) -> dict[str, Any]:
    """The loggers' id for the run. It is new if steps that they may have will come out otherwise.

    That is so after a rewind, and when settings change while an earlier job has reached steps
    beyond the checkpoint.
    """
    step, then = run.position.step, earlier.get("curve")
    settings = [run.identity(), run.optimization.total_steps, run.feeding.skips]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
    now: dict[str, Any] = {"settings": digest, "abandoned": run.checkpoints.folders_after(step)}
    if then and set(now["abandoned"]) <= set(then["abandoned"]):
        # A job that could not tell its end had at most one checkpoint under way.
        untold = step + 2 * every_steps if earlier["state"] in ("running", "killed") else step
        reached = max(then["reached"], earlier["step"], min(untold, earlier["total_steps"]))
        if digest == then["settings"] or reached == step:
            return {"id": then["id"], "reached": reached, **now}
    return {"id": secrets.token_hex(11)[:21], "reached": step, **now}  # SwanLab takes 21 characters
