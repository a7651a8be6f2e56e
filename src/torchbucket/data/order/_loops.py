"""Where each loop over a `Loader` begins, as pure transitions.

| The loader's last event | The next loop begins |
|---|---|
| It was made, or a state was loaded | At the cursor; from an epoch's end, with the next epoch |
| `set_epoch` | At the cursor, even if nothing is left of that epoch |
| A loop gave its epoch's last batch | With the next epoch |
| A loop was left early | At the cursor |
| The same, without a shuffle | With the next epoch, so that an evaluation is always whole |
| A peek: a loop was left after one batch | As if there had been no peek |

The last two rows hold only while the cursor has not been saved. After that the loader goes on from
there, as the saved state would. Of several shuffled peeks in a row only the first is undone, or a
loop that calls `next(iter(loader))` for each step would see one batch for ever.
"""

from __future__ import annotations

from typing import NamedTuple

from torchbucket.data.order._cursor import Cursor


class Loops(NamedTuple):
    """The state of a loader's loops.

    Attributes:
        is_at_end: Nothing is left of the cursor's epoch.
        is_loaded: The cursor is from a saved state.
        is_chosen: `set_epoch` has named the cursor's epoch.
        peeks: The earlier loops of one batch in a row, counted from one that was undone.
        before: How things stood before the latest loop, or None if the cursor was placed since.
        asked: How many batches that loop has asked for.
        is_saved: A state was taken since it last asked.
        is_left: Its iterator is closed.
    """

    cursor: Cursor = Cursor()
    is_at_end: bool = False
    is_loaded: bool = False
    is_chosen: bool = False
    peeks: int = 0
    before: Loops | None = None
    asked: int = 0
    is_saved: bool = False
    is_left: bool = False

    @classmethod
    def load(cls, cursor: Cursor, size: int, *, is_peeking: bool) -> Loops:
        is_at_end = cursor.position > 0 and cursor.position >= size
        return cls(cursor, is_at_end, is_loaded=True, peeks=2 if is_peeking else 0)

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        loops = self._without_peek() if self.is_left else self
        return loops.cursor.epoch + loops.is_at_end

    @property
    def is_peeking(self) -> bool:
        """Batches are being taken with one loop each: this is at least the second in a row.

        A loop that is still open may go on, so it is not counted.
        """
        if self.before is None:
            return self.peeks > 0
        return self.asked == 1 and self.peeks + self.is_left > 1

    def choose(self, epoch: int) -> Loops:
        """A position that was just loaded for the same epoch is kept."""
        loops = self._without_peek()
        if loops.is_loaded and loops.before is None and epoch == loops.cursor.epoch:
            return loops._replace(is_chosen=True)
        return Loops(Cursor(epoch), is_chosen=True)

    def begin(self, *, is_in_order: bool) -> Loops:
        before = self._without_peek()
        if before.before is not None:
            starts_over = before.is_at_end or (is_in_order and not before.is_saved)
            cursor = before.cursor.next_epoch() if starts_over else before.cursor
            is_another = before.peeks > 0 and before.asked == 1
            before = Loops(cursor, peeks=before.peeks + 1 if is_another else 0)
        if is_in_order:
            before = before._replace(peeks=0)
        if before.is_at_end and not before.is_chosen:
            return Loops(before.cursor.next_epoch(), peeks=before.peeks, before=before)
        return before._replace(is_chosen=False, before=before)

    def ask(self) -> Loops:
        return self._replace(asked=self.asked + 1, is_saved=False)

    def receive(self, cursor: Cursor, size: int) -> Loops:
        return self._replace(cursor=cursor, is_at_end=cursor.position >= size)

    def exhaust(self, size: int) -> Loops:
        """The loop has asked in vain. That is no peek, even in an epoch without batches."""
        return self.ask().receive(self.cursor.moved_to(size), size)

    def save(self) -> Loops:
        return self._replace(is_saved=True)

    def leave(self) -> Loops:
        return self._replace(is_left=True)

    def _without_peek(self) -> Loops:
        if self.before is None or self.asked > 1:
            return self
        if not self.asked:
            return self.before
        if self.is_saved or self.peeks:
            return self
        return self.before._replace(peeks=1)
