import pytest

from tests.core.conftest import cache, fake, no_hidden_fault, warnings  # noqa: F401
from tests.fallback.routes import route


@pytest.fixture
def pair(fake, cache):  # noqa: F811
    """Builds Claude, with Claude on Vertex behind it. The SDKs' own retries are left on."""

    def build(**options):
        return cache.fallback(route(fake, "claude"), route(fake, "vertex"), **options)

    return build
