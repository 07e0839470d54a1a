"""Writes a prefix ahead of traffic, by sending it as traffic will."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import BaseMessage, HumanMessage, convert_to_messages
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import RunnableBinding, RunnableConfig

from langcache.engine.requests import Intent, Unsent
from langcache.hooks.handler import Handler
from langcache.hooks.seam import reaches
from langcache.hooks.tickets import INTENT, setting


class Prewarm:
    def __init__(
        self, handler: Handler, model: Any, prompt: LanguageModelInput, metadata: Mapping[str, Any]
    ) -> None:
        bound = model.bound if isinstance(model, RunnableBinding) else model
        if not isinstance(bound, BaseChatModel):
            raise TypeError(
                "prewarm() takes a chat model, or the result of its bind_tools(), "
                f"not {type(model).__name__}."
            )
        self.possible = handler.engine.optimizes and reaches(bound)
        if handler.engine.optimizes and not self.possible:
            name = type(bound).__name__
            handler.engine.notices.warn(("prewarm", name), "Cannot prewarm a %s.", name)
        # A request must end in a user's turn, and that must lie beyond the marker.
        self.messages = [*_messages(prompt), HumanMessage(".")]
        self.config: RunnableConfig = {"callbacks": [handler], "metadata": dict(metadata)}
        self.intent = Intent(kind="prewarm")

    @contextmanager
    def sending(self) -> Iterator[None]:
        with setting(INTENT, self.intent), suppress(Unsent):
            yield


def _messages(prompt: LanguageModelInput) -> list[BaseMessage]:
    if isinstance(prompt, PromptValue):
        return prompt.to_messages()
    return convert_to_messages([prompt] if isinstance(prompt, str) else prompt)
