"""Turns branches and tags into commits, once, so that a push upstream cannot give two hosts different files."""

from functools import cache
from typing import NamedTuple

from .hub import find_commit
from .options import Options


class Commits(NamedTuple):
    """None stands for a folder, or for a part that is not used."""

    model: str | None = None
    tokenizer: str | None = None
    drafter: str | None = None

    def pin(self, options: Options) -> Options:
        speculation = options.speculative_config
        if speculation and self.drafter:
            speculation = speculation.model_copy(update={"revision": self.drafter})
        revisions = {"revision": self.model or options.revision, "tokenizer_revision": self.tokenizer}
        return options.model_copy(update={**revisions, "speculative_config": speculation})

    def describe(self) -> str:
        return ", ".join(f"{part} at commit {commit}" for part, commit in self._asdict().items() if commit)


def find_commits(options: Options) -> Commits:
    @cache
    def find(name: str, revision: str | None) -> str | None:
        return find_commit(name, revision, options.download_dir)

    model, drafter = find(options.model, options.revision), None
    if (speculation := options.speculative_config) and speculation.model:
        is_targets_head = speculation.method == "mtp" and speculation.model == options.model
        drafter = find(speculation.model, speculation.revision or (options.revision if is_targets_head else None))
    return Commits(model, find(*options.tokenizer_source), drafter)
