"""Noticing that a store is down, probing it with few requests, and telling the user.

| State | Begins with                       | Requests                                 |
|-------|-----------------------------------|------------------------------------------|
| Up    | Any answer                        | Go out freely                            |
| Doubt | A failure that may be an outage   | Go out freely, each with its own backoff |
| Down  | Five such failures, and no answer | Wait; about one a second goes as a probe |

Each process probes for itself. What the user has been told, and whether the endpoint has ever
answered, are shared by a process and all its workers.
"""

from __future__ import annotations

import time

from torchbucket._counters import shared_fact
from torchbucket._util.progress import warn

POLL_S = 0.25  # how often a waiting request looks whether it may go
_FAILURES_TO_BE_DOWN = 5
_LONGEST_PROBE_GAP_S = 1.0
_TELL_AFTER_S = 3.0
_FIRST_SILENCE_S = 5.0
_FORGOTTEN_AFTER_S = 60.0


class Outage:
    """How one client's store is doing. Threads share it; a race costs one more probe at most."""

    def __init__(self, service: str, bucket_uri: str) -> None:
        self._service, self._bucket_uri = service, bucket_uri
        self.is_up = False  # so that the first answer is recorded
        self.is_down = False
        self.silence_s = _FIRST_SILENCE_S
        self._has_answered = self._was_silent = False
        self._failures = 0
        self._began_at = self._probe_at = self._told_at = 0.0

    def has_ever_answered(self) -> bool:
        if not self._has_answered:
            with shared_fact(f"answered {self._service}") as fact:
                self._has_answered = bool(fact[0])
        return self._has_answered

    def record_answer(self) -> None:
        """The store has dealt with a request, even if only to refuse it."""
        began_at, now = self._began_at, time.monotonic()
        self.is_up, self.is_down, self._failures, self._began_at = True, False, 0, 0.0
        if not self._has_answered:
            self._has_answered = True
            with shared_fact(f"answered {self._service}") as fact:
                fact[0] = 1
        if self._was_silent:  # a store that is always this slow should not fill the log
            self._was_silent, self.silence_s = False, 2 * self.silence_s
        if began_at and now - began_at >= _TELL_AFTER_S:
            # Positive: when a process last found the store down. Negative: when it came back.
            with shared_fact(f"down {self._service}") as fact:
                if fact[0] > 0:
                    fact[0] = -now
                    warn(f"{self._service} is back after {now - began_at:.0f} s")

    def record_failure(self, cause: str, *, is_throttled: bool) -> None:
        now = time.monotonic()
        self.is_up, self._began_at = False, self._began_at or now
        self._failures += 1
        # Under throttling the refusals of a burst arrive before its answers.
        is_lasting = not is_throttled or now - self._began_at >= _LONGEST_PROBE_GAP_S
        if not self.is_down and self._failures >= _FAILURES_TO_BE_DOWN and is_lasting:
            self.is_down = True
            self._plan_probe(now)
        self._tell(cause, now)

    def record_silence(self, duration_s: float) -> None:
        """Requests are under way, but not a byte has moved for this long."""
        now = time.monotonic()
        self.is_up, self._began_at = False, self._began_at or now - duration_s
        self._was_silent = True
        self._tell(f"no answer for {duration_s:.0f} s", now)

    def admits_probe(self, *, has_failed: bool) -> bool:
        """Requests that have not failed go first, so a few broken objects cannot block the rest."""
        now = time.monotonic()
        if now < self._probe_at + POLL_S * has_failed:
            return False
        self._plan_probe(now)
        return True

    def _plan_probe(self, now: float) -> None:
        self._probe_at = now + min(max(0.05, (now - self._began_at) / 2), _LONGEST_PROBE_GAP_S)

    def _tell(self, cause: str, now: float) -> None:
        if now - self._began_at < _TELL_AFTER_S or now - self._told_at < _LONGEST_PROBE_GAP_S:
            return
        self._told_at = now
        with shared_fact(f"down {self._service}") as fact:
            if fact[0] < 0 and now + fact[0] < _TELL_AFTER_S:
                return  # another process has just seen it back, and our failure is older
            if fact[0] <= 0 or now - fact[0] > _FORGOTTEN_AFTER_S:
                warn(f"waiting for {self._service}, the store of {self._bucket_uri}: {cause}")
            fact[0] = now
