"""Each launch of vLLM's recipes passes `outrider check`, or is refused only for a missing feature or memory."""

import json
import shlex
from pathlib import Path

import pytest
import torch
import yaml

from outrider.deploy.cli import run
from tests.support.published import PUBLISHED, needs_published
from tests.support.servers import ROOT

pytestmark = needs_published
DATA = yaml.safe_load(Path(__file__).with_name("recipes.yaml").read_text())
LAUNCHES = [
    pytest.param(launch, id=f"{recipe}-{index}")
    for recipe, launches in DATA["recipes"].items()
    for index, launch in enumerate(launches)
]


def lay_out(launch, root):
    """Puts all that the launch names under `root`, so that its command runs there unchanged."""
    model, folder = DATA["models"][launch["model"]], root / launch["model"]
    links = dict(DATA["files"])
    if "changes" in model:
        settings = json.loads((PUBLISHED / model["config"] / "config.json").read_text()) if "config" in model else {}
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(settings | model["changes"]))
    else:
        links[launch["model"]] = model["config"]
    for name, source in links.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).symlink_to(PUBLISHED / source)
    for name, settings in DATA["guessed_heads"].items():
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps(settings))
    for name, options in DATA["config_files"].items():
        (root / name).write_text(yaml.safe_dump(options))


@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_launch_passes_or_names_what_is_missing(launch, tmp_path, monkeypatch, capsys):
    lay_out(launch, tmp_path)
    monkeypatch.chdir(tmp_path)
    # Or a stand-in would be planned for this machine's card.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    is_planned = DATA["models"][launch["model"]]["match"] != "stand-in"
    cards = ["--gpu-memory-gib", str(launch["gib"])] if is_planned else ["--device", "cuda"]

    code = run(["check", launch["model"], *shlex.split(launch.get("flags", "")), *cards, "--json"])

    verdict = json.loads(capsys.readouterr().out)
    problems, missing = verdict["problems"], [] if launch["result"] == "passes" else launch["result"]
    assert [phrase for phrase in missing if not any(phrase in problem for problem in problems)] == []
    others = [problem for problem in problems if not any(phrase in problem for phrase in missing)]
    assert others == []
    assert (code, verdict["ok"]) == ((1, False) if missing else (0, True))
    if not missing:
        assert bool(verdict["kv_cache_tokens"]) == is_planned
        assert bool(verdict["drafter"]) == ("--speculative" in launch.get("flags", ""))


@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-v3-two-hosts", "glm-5.2"])
def test_our_own_large_launches_fit_on_h200s(name, tmp_path, capsys):
    args = yaml.safe_load((ROOT / "deploy" / f"{name}.yaml").read_text())["applications"][0]["args"]
    folder = PUBLISHED / args.pop("model").replace("/", "--")
    (tmp_path / "args.yaml").write_text(yaml.safe_dump(args))
    code = run(["check", str(folder), "--config", str(tmp_path / "args.yaml"), "--gpu-memory-gib", "140", "--json"])
    verdict = json.loads(capsys.readouterr().out)
    assert (code, verdict["problems"]) == (0, []) and verdict["kv_cache_tokens"] >= args["max_model_len"]
