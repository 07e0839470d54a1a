"""Things worth saying once."""

import logging

logger = logging.getLogger("langcache")
REMEMBERED = 10_000
"""Bounds memory where warnings have ever new keys. Beyond it, one may be repeated."""


class WarnOnce:
    """Logs each distinct notice once, however many calls run into it.

    It takes no lock, since a finaliser may warn while its thread is in here.
    """

    def __init__(self) -> None:
        self._said: dict[object, object] = {}

    def warn(self, key: object, message: str, *args: object) -> None:
        """Log a warning, unless one with this key has been logged."""
        if len(self._said) >= REMEMBERED:
            self._said = {}
        if self._said.setdefault(key, first := object()) is first:
            logger.warning(message, *args)

    def fault(self, doing: str, error: Exception) -> None:
        """Report a fault of ours by type and place: its message may quote a prompt."""
        frame = error.__traceback__
        while frame and frame.tb_next:
            frame = frame.tb_next
        where = f"{frame.tb_frame.f_globals['__name__']}:{frame.tb_lineno}" if frame else "?"
        self.warn(
            (doing, type(error)),
            "langcache failed while %s (%s at %s). The model call goes on without that step.",
            doing,
            type(error).__name__,
            where,
        )
