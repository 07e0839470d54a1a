"""What a request charges to its call site on being sent, so that concurrent calls see it."""

from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from langcache.planning.lifetime.ttl import TTL_BILLS
from langcache.planning.records import SITES, Site
from langcache.planning.shadow import ShadowWrite, with_write
from langcache.planning.tables import Update


class Reservation(NamedTuple):
    """The charges of one attempt. They stand if it is answered, and are released otherwise."""

    bills: bytes
    """The key of the site's bills for TTLs."""
    variant: bytes
    premium: float = 0.0
    """What the long TTL adds to the price of its writes."""
    skipped: ShadowWrite | None = None
    """Its shadow write, if it leaves some of that unwritten."""
    surplus: float = 0.0
    """See `Site.surplus`."""

    def hold(self, now: float) -> list[Update]:
        """Make the charges."""
        return self._updates(1, now)

    def release(self, now: float) -> list[Update]:
        """Take the charges back, for an attempt that the provider did not answer."""
        return self._updates(-1, now)

    def _updates(self, sign: int, now: float) -> list[Update]:
        updates, write = [], self.skipped
        if premium := sign * self.premium:
            updates.append(TTL_BILLS.change(self.bills, lambda old: old and old.charged(premium)))
        if write and write.due >= now:
            opened = partial(_opened, replace(write, weight=sign * write.weight), now)
            updates += [SITES.change(key, opened) for key in write.sites]
        if self.surplus:
            updates.append(SITES.change(self.variant, partial(_earned, sign * self.surplus)))
        return updates


def _opened(write: ShadowWrite, now: float, site: Site | None) -> Site:
    site = site or Site()
    return replace(site, bills=with_write(site.bills, write, now))


def _earned(surplus: float, site: Site | None) -> Site:
    site = site or Site()
    return replace(site, surplus=site.surplus + surplus)
