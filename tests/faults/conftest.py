from tests.core.conftest import cache, claude, fake, no_hidden_fault, warnings  # noqa: F401
