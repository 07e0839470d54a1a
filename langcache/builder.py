"""A prompt laid out from what changes least to what changes most, for any provider."""

from collections.abc import Iterable, Mapping, Set

from langchain_core.documents import Document
from langchain_core.messages import (
    BaseMessage,
    HumanMessage,
    MessageLikeRepresentation,
    SystemMessage,
    convert_to_messages,
)

Documents = Iterable[str | Document] | Mapping[str, str]


def build_prompt(
    instructions: str,
    *,
    examples: Iterable[tuple[str, str]] = (),
    documents: Documents = (),
    user_data: Documents = (),
    history: Iterable[MessageLikeRepresentation] = (),
    volatile: str | None = None,
    question: str | None = None,
) -> list[BaseMessage]:
    """Build the messages for one call.

    Args:
        instructions: The same for every user and call.
        examples: Pairs of an input and the answer wanted, in the order given.
        documents: Shared by all users. They are sorted, so the order of retrieval does not matter.
        user_data: Documents of one user's own, sorted too.
        history: The conversation so far.
        volatile: What changes on each call, such as the time. Leave it out of the saved history.
        question: The new turn, if `history` does not end with it.
    """
    if isinstance(examples, Set):
        examples = sorted(examples)
    shown = [
        f"<example>\n<input>\n{given}\n</input>\n<answer>\n{wanted}\n</answer>\n</example>"
        for given, wanted in examples
    ]
    # One block a layer: each end is then a place where a breakpoint can stand.
    layers = [[instructions, *shown], _documents(documents), _documents(user_data)]
    system = _blocks("\n\n".join(filter(None, layer)) for layer in layers)
    messages = [*([SystemMessage(system)] if system else []), *convert_to_messages(history)]
    if last := _blocks([volatile, question]):
        messages.append(HumanMessage(last))
    return messages


def _documents(documents: Documents) -> list[str]:
    if isinstance(documents, str | Document):
        documents = [documents]
    if isinstance(documents, Mapping):
        texts = [f"{name}\n{text}" for name, text in documents.items()]
    else:
        texts = [each.page_content if isinstance(each, Document) else each for each in documents]
    return [f"<document>\n{text}\n</document>" for text in sorted(texts)]


def _blocks(texts: Iterable[str | None]) -> list[str | dict[str, object]]:
    return [{"type": "text", "text": text} for text in texts if text and not text.isspace()]
