"""Fixtures for an application's own tests. pytest loads this in every run, so it imports late."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from langcache import LangCache
    from langcache.testing import FakeProvider


@pytest.fixture
def fake_provider() -> "FakeProvider":
    """Simulated providers on a virtual clock. `chat_model()` gives a real model that uses them."""
    from langcache.testing import FakeProvider

    return FakeProvider()


@pytest.fixture
def prompt_cache(
    fake_provider: "FakeProvider", monkeypatch: pytest.MonkeyPatch
) -> "Iterator[LangCache]":
    """A LangCache on the clock of `fake_provider`."""
    from langcache import LangCache

    monkeypatch.delenv("LANGCACHE_MODE", raising=False)
    with LangCache(clock=fake_provider.clock) as cache:
        yield cache
