"""Work that many operations need at once, and that only one of them should do."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable

from torchbucket.storage.http._messages import Op, Pause

_POLL_S = 0.004


class SingleFlight:
    """An operation waits only for those of its own thread, since another's may not be moving."""

    def __init__(self) -> None:
        self._busy: set[Hashable] = set()

    def once(self, name: Hashable, is_done: Callable[[], object], work: Op[object]) -> Op[None]:
        """Do `work`, unless it is done, or another operation gets it done meanwhile."""
        name = os.getpid(), threading.get_ident(), name
        while name in self._busy and not is_done():
            yield Pause(_POLL_S, False)
        if not is_done():
            self._busy.add(name)
            try:
                yield from work
            finally:
                self._busy.discard(name)
