import pytest

from tests.core.conftest import cache, fake, no_hidden_fault, warnings  # noqa: F401
from tests.providers.routes import ROUTES


@pytest.fixture(params=ROUTES)
def route(request):
    return ROUTES[request.param]
