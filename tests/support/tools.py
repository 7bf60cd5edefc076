"""Programs that the tests run. Each is installed under .venv/tools when it is first wanted.

That takes micromamba, mamba or conda. Without one, the programs must be on PATH already.
"""

import fcntl
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".venv/tools"
_KUBERNETES = "kubernetes-server=1.34.3"
_CONDA_FORGE = {
    "bwrap": "bubblewrap=0.11.1",
    "docker-compose": "docker-compose=5.5.1",
    "etcd": "etcd=3.4.16",
    "helm": "kubernetes-helm=4.2.0",
    "kube-apiserver": _KUBERNETES,
    "kube-controller-manager": _KUBERNETES,
    "kube-scheduler": _KUBERNETES,
    "npm": "nodejs=22",
    "prometheus": "prometheus=2.34.0",
}


@cache
def tool(name):
    """The program's path."""
    if name == "promtool":  # conda-forge's Prometheus comes without it
        return shutil.which(name) or _from_debian(name)
    package = _CONDA_FORGE[name]
    folder = FOLDER / package.replace("=", "-")
    if not (folder / "installed").exists():
        installer = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
        if not installer:
            return shutil.which(name) or _fail(
                f"the tests need {name}: put it on PATH, or install micromamba, mamba or conda, "
                f"with which they fetch conda-forge's {package}"
            )
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        install_once(
            folder, lambda: run_or_fail(installer, "create", *options, "--prefix", folder, package)
        )
    return str(folder / "bin" / name)


def _from_debian(name):
    """Only unpacked: installing the package would start a Prometheus service."""
    folder = FOLDER / name

    def unpack():
        if not shutil.which("apt-get"):
            _fail(f"the tests need {name} on PATH; it comes with Prometheus")
        (folder / "lists/partial").mkdir(parents=True)
        own = ["-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}/lists"]
        # A third party's repository may fail to update, and is not needed.
        subprocess.run(["apt-get", *own, "-qq", "update"], capture_output=True)
        # It has a package of its own from Debian 13 on.
        package = name if run_or_fail("apt-cache", *own, "pkgnames", name).strip() else "prometheus"
        run_or_fail("apt-get", *own, "-qq", "download", package, cwd=folder)
        (archive,) = folder.glob("*.deb")
        run_or_fail("dpkg-deb", "--extract", archive, folder)
        archive.unlink()
        shutil.rmtree(folder / "lists")

    install_once(folder, unpack)
    return str(folder / "usr/bin" / name)


def install_once(folder, install):
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "installed").exists():
            shutil.rmtree(folder, ignore_errors=True)  # what an interrupted run left
            install()
            (folder / "installed").touch()


def run_or_fail(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        _fail(f"`{' '.join(map(str, command))}` failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def _fail(message):
    raise RuntimeError(message)


if __name__ == "__main__":
    try:
        for wanted in sys.argv[1:]:
            tool(wanted)
    except RuntimeError as error:
        sys.exit(str(error))
