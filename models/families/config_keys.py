"""Config keys that change a model's results, and that transformers' config classes may not declare."""

from typing import Any

from ..errors import StartupError


def require(config: Any, **supported: Any) -> None:
    """Each key must be absent, null or as given. For None, anything that means "off" will do."""
    for key, wanted in supported.items():
        found = getattr(config, key, None)
        if found not in (None, wanted) and (found or wanted):
            advice = "without it" if wanted is None else f"with {wanted!r}"
            raise StartupError(f"{key} {found!r} is not supported. Use a model {advice}.")


class ReadKeys:
    """Wraps a config, and records every key that is read, present or not."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self.requested: set[str] = set()

    def __getattr__(self, key: str) -> Any:
        self.requested.add(key)
        return getattr(self._config, key)
