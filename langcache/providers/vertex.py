"""Claude on Google Cloud: https://platform.claude.com/docs/en/build-with-claude/prompt-caching"""

import re
from typing import ClassVar

from langcache.providers.anthropic import Anthropic
from langcache.providers.base import Endpoint
from langcache.providers.claude import BEFORE_4_5
from langcache.providers.prices import REGIONAL


class Vertex(Anthropic):
    """Claude on Vertex AI, in the Messages format."""

    name: ClassVar[str] = "vertex"
    apis: ClassVar[tuple[str, ...]] = ("vertex-messages", "messages")
    default_for = "vertex-messages"
    provider = "vertex"
    hosts = re.compile(r"aiplatform\b.*\.googleapis\.com$")
    models = None
    warming_output = 1  # only Anthropic's own API is documented to take a request for none

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        regional = self.at_home(endpoint) and endpoint.host != "aiplatform.googleapis.com"
        if regional and not BEFORE_4_5.search(self.model):
            self.price_list += REGIONAL
