"""Runs a user's `TokenDrafter` in the draft role."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import islice
from operator import index
from pkgutil import resolve_name

from ..config.engine_config import EngineConfig
from ..config.plugins import installed_plugins
from .lookup import DraftRequest, Lookup, Proposal

logger = logging.getLogger(__name__)


class TokenDrafter(ABC):
    """Provisional. One is made for an engine, with no arguments, and serves all its requests."""

    @abstractmethod
    def propose(self, token_ids: Sequence[int], max_drafts: int) -> Iterable[int]:
        """Guesses what follows a request's prompt and output so far."""


class PluginDrafter(Lookup):
    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._plugin: TokenDrafter = resolve_name(installed_plugins()[config.draft_method])()
        self._vocabulary = range(config.target.spec.vocab_size)
        self._has_warned = False

    def propose(self, request: DraftRequest, max_drafts: int) -> Proposal:
        return Proposal(self._propose(request, max_drafts) if max_drafts else [])

    def _propose(self, request: DraftRequest, max_drafts: int) -> list[int]:
        # A copy, so that a plug-in cannot change the role's own list.
        drafts = list(map(index, islice(self._plugin.propose(request.token_ids[:], max_drafts), max_drafts)))
        if all(token in self._vocabulary for token in drafts):
            return drafts
        if not self._has_warned:
            logger.warning(
                "Drafter %r proposed ids outside the vocabulary; such drafts are dropped.", self.config.draft_method
            )
            self._has_warned = True
        return []
