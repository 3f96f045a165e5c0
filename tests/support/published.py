"""Real configs and chat templates, which are third parties' and so lie beside the checkout."""

import json
from pathlib import Path

import pytest

PUBLISHED = Path(__file__).parents[3] / "shared/data/published"
needs_published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="needs ../shared/data/published")


def published(*patterns):
    return sorted(str(path.relative_to(PUBLISHED)) for pattern in patterns for path in PUBLISHED.glob(pattern))


def read_template(name):
    text = (PUBLISHED / name).read_text(encoding="utf-8")
    return json.loads(text)["chat_template"] if name.endswith(".json") else text
