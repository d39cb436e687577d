"""The package as users get it: installed outside the checkout, beside the dependencies that are here already."""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.process import ROOT, users_environment

pytest.importorskip("hatchling")


def run(*command, cwd):
    environment = {name: value for name, value in users_environment().items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    (built,) = folder.glob("*.whl")
    assert built.name.endswith("-py3-none-any.whl")
    return built


def git_url(folder):
    """Of a new repository that holds the files as they are now."""
    source = shutil.copytree(ROOT / "src", folder / "source/src").parent
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit --message test"):
        run("git", *command.split(), cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("package", [wheel, git_url])
def test_check_and_the_first_snippet_run_when_installed(tmp_path, package):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    (site,), python = home.glob("lib/python*/site-packages"), home / "bin/python"
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile"]
    run(python, "-m", "pip", "install", *options, package(tmp_path), cwd=tmp_path)
    assert " passed, 0 failed" in run(home / "bin/tilewright", "check", cwd=tmp_path)
    snippet = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    printed = run(python, "-c", snippet + "print(tw.__file__)", cwd=tmp_path)
    installed = Path(printed.splitlines()[-1]).parent
    assert printed.startswith("backend: ") and installed == site / "tilewright"
    assert (installed / "py.typed").exists() and list(installed.glob("tables/*.json"))
