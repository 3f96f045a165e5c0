"""Built manifests, the programs that check them, and the RayService's schema."""

import hashlib
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.servers import ROOT

MANIFESTS = ROOT / "manifests"
OVERLAYS = sorted(path.name for path in (MANIFESTS / "overlays").iterdir())
CRD_URL = "https://raw.githubusercontent.com/ray-project/kuberay/feeaf72f/ray-operator/config/crd/bases/ray.io_rayservices.yaml"
CRD_SHA256 = "0a8fc325e6e22b9231c1f282b309555e2ecf94227ca20a03df3d1d9a403907ab"


def unavailable(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def program(name):
    return shutil.which(name) or unavailable(f"{name} on PATH")


@cache
def crd_text():
    if path := os.environ.get("RAYSERVICE_CRD"):
        raw = Path(path).read_bytes()
    else:
        try:
            raw = httpx.get(CRD_URL, timeout=60).raise_for_status().content
        except httpx.HTTPError as error:
            unavailable(f"{CRD_URL} ({error}), or a copy named by RAYSERVICE_CRD")
    assert hashlib.sha256(raw).hexdigest() == CRD_SHA256
    return raw.decode()


@cache
def built_text(overlay):
    command = [program("kubectl"), "kustomize", MANIFESTS / "overlays" / overlay]
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stdout


def built(overlay, kind=None):
    return [each for each in yaml.safe_load_all(built_text(overlay)) if kind in (None, each["kind"])]


def serve_config(overlay):
    return yaml.safe_load(built(overlay, "RayService")[0]["spec"]["serveConfigV2"])


def pod_groups(overlay):
    cluster = built(overlay, "RayService")[0]["spec"]["rayClusterConfig"]
    return {"head": cluster["headGroupSpec"], **{each["groupName"]: each for each in cluster["workerGroupSpecs"]}}
