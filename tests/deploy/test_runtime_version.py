"""The image holds one stated version of ONNX Runtime."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement

from support.servers import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text()


@pytest.fixture
def pinned():
    (version,) = re.findall(r"^ARG ONNXRUNTIME_VERSION=(\d+\.\d+\.\d+)$", DOCKERFILE, re.MULTILINE)
    return version


def test_the_first_install_asks_for_a_version_that_the_package_allows(pinned):
    first_install = re.search(r"pip install .*", DOCKERFILE)[0]
    assert '"onnxruntime==$ONNXRUNTIME_VERSION"' in first_install
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (runtime,) = (need for need in needs if need.name == "onnxruntime")
    assert pinned in runtime.specifier


def test_the_manual_names_it(pinned):
    assert f"ONNX Runtime {pinned}" in (ROOT / "docs/deployment.md").read_text()


@pytest.mark.slow
def test_the_image_has_it(pinned, image, podman):
    script = "import onnxruntime; print(onnxruntime.__version__)"
    assert podman("run", "--rm", "--entrypoint=python", image, "-c", script) == pinned
