"""The package as users get it, run from outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.engines import random_tokens
from tests.support.servers import serve

ROOT = Path(__file__).parents[2]


@pytest.fixture
def source(tmp_path, monkeypatch):
    """The checkout without its build products."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    products = shutil.ignore_patterns(".*", "*.so", "__pycache__", "*.egg-info", "build", "dist")
    return shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=products)


def install(target, folder, env=None):
    """Into a new environment that borrows this one's dependencies. Returns its Python."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", packages, target], check=True, env=os.environ | (env or {}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert (packages / "bin/warmturn").is_file()
    return folder / "bin/python"


def serves_with(python, model, folder):
    with serve(model, python=python, cwd=folder) as server:
        api = server.api()
        assert "<title>Warmturn" in api.call("/")[2]
        answer = api.complete(random_tokens(40, seed=0))
        assert (answer["route"], len(answer["tokens"])) == ("remote", 12)
        for worker in api.workers():
            assert f"{ROOT}/engine" not in Path(f"/proc/{worker['pid']}/maps").read_text()
        return {worker["backend"] for worker in api.workers()}, server.log


def test_a_wheel_built_from_the_sdist_serves(source, tiny_model, tmp_path):
    # Every other test runs the optimised kernels, which take a minute to compile.
    compiler = tmp_path / "unoptimised"
    compiler.write_text('#!/bin/sh\nexec c++ "$@" -O0\n')
    compiler.chmod(0o755)
    env = os.environ | {"CC": str(compiler), "CXX": str(compiler)}
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, env=env)
    (wheel,) = source.glob("dist/*.whl")
    python = install(wheel, tmp_path / "venv")
    shutil.rmtree(source)
    backends, log = serves_with(python, tiny_model, tmp_path)
    assert backends == {"cpu"}
    assert "slow" not in log


def test_without_a_compiler_it_installs_and_says_that_it_is_slow(source, tiny_model, tmp_path):
    python = install(source, tmp_path / "venv", {"CC": "/no/compiler", "CXX": "/no/compiler"})
    shutil.rmtree(source)
    backends, log = serves_with(python, tiny_model, tmp_path)
    assert backends == {"reference"}
    assert "slow reference backend: the C++ extension was not built" in log
    with serve(tiny_model, "--backend", "cpu", python=python, cwd=tmp_path) as insisting:
        assert insisting.process.wait(120) == 1
        assert "--backend cpu cannot be used" in insisting.log
