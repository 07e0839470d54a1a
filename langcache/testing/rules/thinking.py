"""Claude's signed thinking: https://platform.claude.com/docs/en/build-with-claude/preserved-thinking

A signature names its model, and holds hashes of the account, the system prompt, the whole prompt
without any thinking, and the signature before it. A last hash seals those and the thinking. So
checking one needs no memory of having issued it.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from xxhash import xxh3_64

from langcache.testing.exchange import ApiError, Json
from langcache.testing.prompt import Block, Prompt, fingerprint
from langcache.testing.rules.claude import claude

THINKING = ("thinking", "redacted_thinking")
BINDING_BETA = "thinking-binding-controls-2026-08-01"


class _Signature(NamedTuple):
    """What a thinking block is bound to."""

    model: str
    account: str
    system: str
    prefix: str
    previous: str

    def sealed(self, thinking: str) -> str:
        return "_".join((*self, _short([thinking, *self])))


def sign(prompt: Prompt, thinking: str) -> str:
    *earlier, (_, prefix) = _prefixes(prompt.with_cleared or prompt.blocks)
    model = _name(prompt.model)
    own = [block.label for block, _ in earlier if block and block.label.startswith(f"{model}_")]
    previous = _short(own[-1] if own else "")
    return _Signature(model, _short(prompt.scope), _system(prompt), prefix, previous).sealed(
        thinking
    )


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
        elif claude(signature.model).binds_thinking:
            previous = block.label
        if cause:
            kind = "thinking_mismatch_allowed" if kept else "thinking_dropped"
            noticed.append(
                {"type": kind, "path": block.path, "reason": f"{cause}_binding_mismatch"}
            )
    prompt.blocks = [block for block in prompt.blocks if id(block) not in dropped]
    return noticed


def _mismatch(signature: _Signature, prompt: Prompt, prefix: str, previous: str) -> str | None:
    """The first check that a block fails. The first block sent may follow any other."""
    author = claude(signature.model)
    if author.binds_account and signature.account != _short(prompt.scope):
        return "organization"
    if not author.shares_thinking and signature.model != _name(prompt.model):
        return "model"
    follows = not previous or signature.previous == _short(previous)
    if author.binds_thinking and not (signature.prefix == prefix and follows):
        return "prefix"
    return None


def _prefixes(blocks: list[Block]) -> Iterator[tuple[Block | None, str]]:
    """Each thinking block with the hash of what precedes it, then None with the hash of all."""
    prefix = xxh3_64()
    for block in blocks:
        if block.kind in THINKING:
            yield block, prefix.hexdigest()
        else:
            prefix.update(block.head() + (block.bound or block.text).encode())
    yield None, prefix.hexdigest()


def turn_start(blocks: list[Block]) -> int:
    """The index of the last block that the user wrote, as opposed to a tool."""
    for index in range(len(blocks) - 1, -1, -1):
        if blocks[index].role == "user" and blocks[index].kind != "tool_result":
            return index
    return 0


def strip_old(prompt: Prompt) -> None:
    """Older models do not read the thinking of finished turns."""
    if not claude(prompt.model).keeps_old_thinking:
        start = turn_start(prompt.blocks)
        earlier = [block for block in prompt.blocks[:start] if block.kind not in THINKING]
        prompt.blocks = earlier + prompt.blocks[start:]


def _read(block: Block) -> _Signature:
    if block.kind == "thinking" and not block.text and not block.label:
        raise ApiError(f"{block.path}.thinking: each thinking block must contain thinking")
    parts = block.label.split("_")[:-1]
    if len(parts) == len(_Signature._fields):
        signature = _Signature(*parts)
        if signature.sealed(block.text) == block.label and claude(signature.model).family:
            return signature
    raise ApiError(f"{block.path}: {_invalid(block)}")


def _invalid(block: Block) -> str:
    field = "signature" if block.kind == "thinking" else "data"
    return f"Invalid `{field}` in `{block.kind}` block"


def _unbound(block: Block, signature: _Signature, prompt: Prompt, *, has_beta: bool) -> ApiError:
    message = (
        f"{_merged_path(block, prompt.blocks)}: {_invalid(block)}. The block is bound to a "
        "different conversation. Remove the block, or set "
        '`thinking.block_binding.prefix_mismatch_behavior` to "drop_block".'
    )
    if not has_beta:
        message += (
            f" That setting requires the `{BINDING_BETA}` value in the `anthropic-beta` header."
        )
    if signature.system != _system(prompt):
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


def _name(model: str) -> str:
    """A name that is the same on every platform. Mythos and Fable read each other's thinking."""
    found = claude(model)
    family, (major, minor) = found.family.replace("mythos", "fable"), found.version
    return f"claude-{family}-{major}-{minor}" if family else "other"


def _system(prompt: Prompt) -> str:
    return _short([block.text for block in prompt.blocks if block.section == "system"])


def _short(value: object) -> str:
    return fingerprint(value)[:8]
