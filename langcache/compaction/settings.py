"""What a user says about compaction."""

from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Literal, get_args

from langcache.compaction.policy import AUTO_KEEP, KEEP_AT_MOST

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel

Strategy = Literal["summarize", "clear_tool_results", "trim"]

INSTRUCTION = """\
Write a summary of the conversation so far. It will replace the messages above, so include all \
that is needed to carry on: the user's goal and requests, with their constraints; what has been \
done, found and decided; exact names, paths, identifiers and figures that still matter; and what \
remains to do. Carry over whatever still matters from any earlier summary. Reply with the summary \
alone, as plain text, and do not call a tool."""


@dataclass(frozen=True, eq=False)
class Compaction:
    """When and how to shorten what the model sees. The thread keeps its whole history.

    Args:
        trigger: Compact when the whole prompt reaches this many tokens. By default, three
            quarters of the model's context window.
        keep: At least this many tokens of the newest history stay word for word. By default,
            15% of the lowest threshold, or 20,000 with `early="auto"`.
        strategy: What becomes of the rest: "summarize", "clear_tool_results" or "trim".
        early: From this size on, compact before `trigger` where that costs less. With "auto",
            compact at any size where that is expected to pay.
        recall: Give the agent a tool that searches what was left out. It needs the middleware.
        instruction: What to ask for when summarizing.
        model: Writes every summary, in place of the conversation's own model.
        cold_model: Writes a summary when that costs less, as it may once the cache has lapsed.
    """

    trigger: int | None = None
    keep: int | None = None
    strategy: Strategy = "summarize"
    _: KW_ONLY
    early: int | Literal["auto"] | None = None
    recall: bool = False
    instruction: str = INSTRUCTION
    model: "BaseChatModel | str | None" = None
    cold_model: "BaseChatModel | str | None" = None
    writer: "BaseChatModel | None" = field(default=None, init=False, repr=False)
    """Whichever of those two was given."""

    def __post_init__(self) -> None:
        if self.strategy not in get_args(Strategy):
            valid = ", ".join(map(repr, get_args(Strategy)))
            raise ValueError(f"strategy must be one of {valid}, not {self.strategy!r}.")
        if not isinstance(self.recall, bool):
            raise ValueError(f"recall must be True or False, not {self.recall!r}.")
        self._check_sizes()
        check_instruction(self.instruction)
        models = [name for name in ("model", "cold_model") if getattr(self, name) is not None]
        if len(models) > 1:
            raise ValueError("Give model or cold_model, not both: model writes every summary.")
        for name in models:
            if self.strategy != "summarize":
                raise ValueError(f"{name} writes summaries, so it needs strategy='summarize'.")
            object.__setattr__(self, "writer", chat_model(name, getattr(self, name)))

    def _check_sizes(self) -> None:
        early = None if self.early == "auto" else self.early
        sizes = ("trigger", self.trigger, 1), ("early", early, 1), ("keep", self.keep, 0)
        for name, value, least in sizes:
            if value is not None and (type(value) is not int or value < least):
                wanted = '"auto" or ' * (name == "early") + "a whole number of tokens"
                raise ValueError(f"{name} must be {wanted}, {least} or more, not {value!r}.")
        if early and self.trigger and early > self.trigger:
            raise ValueError(f"early ({early:,}) must not exceed trigger ({self.trigger:,}).")
        name, lowest = ("early", early) if early else ("trigger", self.trigger)
        keep = AUTO_KEEP if self.keep is None and self.early == "auto" else self.keep
        if lowest and keep and keep > lowest * KEEP_AT_MOST:
            raise ValueError(
                f"keep ({keep:,}) is too close to {name} ({lowest:,}), so nearly every call "
                f"would compact. It can be at most {int(lowest * KEEP_AT_MOST):,}."
            )


def check_instruction(instruction: object) -> None:
    """Raise unless a summary's instruction is some text."""
    if not isinstance(instruction, str) or not instruction.strip():
        raise ValueError(f"instruction must be some text, not {instruction!r}.")


def chat_model(name: str, model: object) -> "BaseChatModel":
    """Check or build the chat model that was given as the argument `name`."""
    from langchain_core.language_models import BaseChatModel

    if isinstance(model, str):
        from langchain.chat_models import init_chat_model

        model = init_chat_model(model)
    if not isinstance(model, BaseChatModel):
        raise TypeError(
            f'{name} must be a chat model or a "provider:model" string, not {type(model).__name__}.'
        )
    return model
