"""Claude's signed thinking: https://platform.claude.com/docs/en/build-with-claude/preserved-thinking

A signature holds hashes of the thinking, of who may read it, of the prompt before it without any
thinking, and of the signature before it. So checking one needs no memory of having issued it.
"""

import re
from collections.abc import Iterator
from itertools import groupby

from xxhash import xxh3_64

from langcache.testing.exchange import ApiError, Json
from langcache.testing.prompt import Block, Prompt, fingerprint
from langcache.testing.rules.claude import claude

THINKING = ("thinking", "redacted_thinking")
BINDING_BETA = "thinking-binding-controls-2026-08-01"
ANYONE = fingerprint("")[:8]
# The last two parts are optional, so that histories stored by version 0.2 stay valid.
SIGNATURE = re.compile(
    r"(?P<sealed>claude_(?P<thinking>.{8})_(?P<account>.{8})(?P<model>.{8})_(?P<prefix>.{16})"
    r"_(?P<previous>.{8})(_(?P<system>.{8}))?)(?(system)_(?P<seal>.{8}))"
)


def sign(prompt: Prompt, thinking: str) -> str:
    """Make the signature of thinking that follows this prompt."""
    author = claude(prompt.model)
    if not author.family:
        return _short(thinking)
    *earlier, (_, prefix) = _prefixes(prompt.with_cleared or prompt.blocks)
    account = _short(prompt.scope) if author.binds_account else ANYONE
    model = ANYONE if author.shares_thinking else _model(prompt)
    previous = next((b.label for b, _ in reversed(earlier) if b and model in b.label), "")
    parts = _short(thinking), account + model, prefix, _short(previous), _system(prompt)
    sealed = "_".join(("claude", *parts))
    return f"{sealed}_{_short(sealed)}"


def verify(prompt: Prompt, on_mismatch: str, *, has_beta: bool = False) -> list[Json]:
    """Refuse forged thinking, remove what this model may not read, and list what was noticed.

    `on_mismatch` is "error", "drop_block" or "allow", for a block whose prefix has changed.
    """
    if not claude(prompt.model).family or all(b.kind not in THINKING for b in prompt.blocks):
        return []
    noticed, dropped, previous = [], set(), ""
    for block, prefix in _prefixes(prompt.blocks):
        if block is None:
            break
        signature = _read(block)
        cause = _mismatch(signature, prompt, prefix, previous)
        if cause == "prefix" and on_mismatch == "error":
            raise _unbound(block, signature, prompt, has_beta=has_beta)
        kept = cause is None or (cause, on_mismatch) == ("prefix", "allow")
        if not kept:
            dropped.add(id(block))
        elif signature["model"] != ANYONE:
            previous = block.label
        if cause:
            kind = "thinking_mismatch_allowed" if kept else "thinking_dropped"
            noticed.append(
                {"type": kind, "path": block.path, "reason": f"{cause}_binding_mismatch"}
            )
    prompt.blocks = [block for block in prompt.blocks if id(block) not in dropped]
    return noticed


def _mismatch(signature: re.Match[str], prompt: Prompt, prefix: str, previous: str) -> str | None:
    """The first check that a block fails. The first block sent may follow any other."""
    if signature["account"] not in (ANYONE, _short(prompt.scope)):
        return "organization"
    if signature["model"] == ANYONE:
        return None
    if signature["model"] != _model(prompt):
        return "model"
    follows = not previous or signature["previous"] == _short(previous)
    fits = signature["prefix"] == prefix and follows
    return "prefix" if claude(prompt.model).binds_thinking and not fits else None


def _prefixes(blocks: list[Block]) -> Iterator[tuple[Block | None, str]]:
    """Each thinking block with the hash of what precedes it, then None with the hash of all.

    The white space around a text does not count.
    """
    tools = [block.bound or block.text for block in blocks if block.section == "tools"]
    prefix = xxh3_64("\0".join(tools).encode())
    for block in blocks:
        if block.kind in THINKING:
            yield block, prefix.hexdigest()
        elif block.section != "tools":
            text = block.text.strip() if block.kind == "text" else block.text
            prefix.update(block.head() + (block.bound or text).encode())
    yield None, prefix.hexdigest()


def turn_start(blocks: list[Block]) -> int:
    """The index of the last block that the user wrote, as opposed to a tool."""
    for index in range(len(blocks) - 1, -1, -1):
        if blocks[index].role == "user" and blocks[index].kind != "tool_result":
            return index
    return 0


def strip_old(prompt: Prompt) -> None:
    """Remove the thinking of finished turns, if the model is too old to read it."""
    if not claude(prompt.model).keeps_old_thinking:
        start = turn_start(prompt.blocks)
        earlier = [block for block in prompt.blocks[:start] if block.kind not in THINKING]
        prompt.blocks = earlier + prompt.blocks[start:]


def _read(block: Block) -> re.Match[str]:
    if block.kind == "thinking" and not block.text and not block.label:
        raise ApiError(f"{block.path}.thinking: each thinking block must contain thinking")
    found = SIGNATURE.fullmatch(block.label)
    intact = found and found["seal"] in (None, _short(found["sealed"]))
    if found and intact and found["thinking"] == _short(block.text):
        return found
    raise ApiError(f"{block.path}: {_invalid(block)}")


def _invalid(block: Block) -> str:
    field = "signature" if block.kind == "thinking" else "data"
    return f"Invalid `{field}` in `{block.kind}` block"


def _unbound(block: Block, signature: re.Match[str], prompt: Prompt, *, has_beta: bool) -> ApiError:
    message = (
        f"{_merged_path(block, prompt.blocks)}: {_invalid(block)}. The block is bound to a "
        "different conversation. Remove the block, or set "
        '`thinking.block_binding.prefix_mismatch_behavior` to "drop_block".'
    )
    if not has_beta:
        message += (
            f" That setting requires the `{BINDING_BETA}` value in the `anthropic-beta` header."
        )
    if signature["system"] not in (None, _system(prompt)):
        message += " The `system` prompt differs from the one this block was created with."
    return ApiError(message)


def _merged_path(block: Block, blocks: list[Block]) -> str:
    """This error counts a system message, or a repeated role, as part of the message before it."""
    spoken = (each for each in blocks if each.role in ("user", "assistant"))
    for number, (_, run) in enumerate(groupby(spoken, lambda each: each.role)):
        for index, each in enumerate(run):
            if each is block:
                return f"messages.{number}.content.{index}"
    return block.path


def _model(prompt: Prompt) -> str:
    """The same on every platform. Mythos and Fable read each other's thinking."""
    found = claude(prompt.model)
    major, minor = found.version
    return _short(f"claude-{found.family.replace('mythos', 'fable')}-{major}-{minor}")


def _system(prompt: Prompt) -> str:
    return _short([block.text for block in prompt.blocks if block.section == "system"])


def _short(value: object) -> str:
    return fingerprint(value)[:8]
