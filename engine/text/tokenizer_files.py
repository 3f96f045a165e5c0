"""Carries a tokenizer from an engine to an ingress, which then needs neither the Hub nor the model's volume."""

from pathlib import Path
from typing import NamedTuple, Self

from ..config.engine_config import EngineConfig
from ..config.options import Options
from ..startup.hub import tokenizer_paths
from ..startup.preflight import read_chat_template


class TokenizerFiles(NamedTuple):
    contents: dict[str, bytes]  # by path within the model's folder
    chat_template: str | None  # the text of that option

    @classmethod
    def read(cls, config: EngineConfig) -> Self:
        options, folder = config.options, config.tokenizer_folder
        assert folder is not None
        paths = tokenizer_paths(folder, options.trust_remote_code)
        template = read_chat_template(options.chat_template) if options.chat_template else None
        return cls({str(path.relative_to(folder)): path.read_bytes() for path in paths}, template)

    def unpack(self, options: Options, folder: Path) -> Options:
        """Returns options that load the tokenizer from `folder`."""
        for name, content in self.contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return options.model_copy(update={"tokenizer": str(folder), "chat_template": self.chat_template})
