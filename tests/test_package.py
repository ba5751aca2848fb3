"""The wheel, and an install from a git URL, each work away from the checkout."""

import subprocess
import sys

import pytest

from .lab.install import ROOT


@pytest.mark.heavy
@pytest.mark.on("redis")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_works_elsewhere(site, tmp_path, source):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", ROOT)
        [requirement] = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "-q", requirement)
    for url in (site.url, "sqlite:///locks.db"):
        assert int(run("env/bin/aiolocks", "run", "--url", url, "x", "--", "printenv", "AIOLOCKS_FENCE")) > 0
    assert list(tmp_path.glob("env/lib/*/site-packages/aiolocks/py.typed"))
