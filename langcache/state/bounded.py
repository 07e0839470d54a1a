"""A mapping that drops its oldest records once their weights exceed a capacity."""

from collections import OrderedDict
from typing import Any

from langcache.planning.tables import Table, Update

Held = tuple[Any, float, int]
"""A record, its expiry and its weight."""


class Bounded(OrderedDict[Any, Held]):
    """Records in the order in which they were put. Its user does the locking.

    A call uses some forty records, for which cachetools would take a sixth of its time budget.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self._weight = capacity, 0

    def apply(self, update: Update, now: float) -> bool:
        """Carry out an update. False if its function gave back the record that it was given."""
        key, record = update.key, update.record
        if update.change:
            held = self.get(key)
            old = held[0] if held and held[1] > now else None
            if (record := update.change(old)) is old:
                return False
        if held := self.pop(key, None):
            self._weight -= held[2]
        if record is not None:
            self[key] = record, now + (update.lifetime or update.table.lifetime), update.weight
            self._weight += update.weight
            while self._weight > self.capacity and self:
                _, oldest = self.popitem(last=False)
                self._weight -= oldest[2]
        return True

    def restore(self, table: Table[Any], key: object, held: Held) -> None:
        """Put a record that already has its expiry, as one from another worker does."""
        record, expires, weight = held
        self.apply(table.put(key, record, expires, weight), now=0.0)
