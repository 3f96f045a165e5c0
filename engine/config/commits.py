"""Pins branches and tags to commits, so that a push upstream cannot give two hosts different files."""

from typing import NamedTuple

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
