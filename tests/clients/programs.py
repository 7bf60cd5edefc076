"""The coding agents from npm, and how each is pointed at a server. `make test-clients` runs this.

Each gets an empty home folder and environment, a made-up key, and its telemetry turned off.
"""

import json
import os
import platform
import shutil
from pathlib import Path

from tests.support.real_templates import real_templates
from tests.support.tools import FOLDER, install_once, run_or_fail, tool

KEY, TASK = "made-up-key", "Write the six files."
PACKAGES = ["@anthropic-ai/claude-code@2.1.358", "@openai/codex@0.177.3", "opencode-ai@1.19.5"]
_FOLDER = FOLDER / "clients"
_MACHINE = {"x86_64": "x64", "aarch64": "arm64"}.get(platform.machine())


def install():
    def fetch():
        npm = shutil.which("npm") or tool("npm")
        os.environ["PATH"] += os.pathsep + str(Path(npm).parent)  # for node
        run_or_fail(npm, "install", "--ignore-scripts", "--prefix", _FOLDER, *PACKAGES)

    install_once(_FOLDER, fetch)
    real_templates()


def _program(pattern):
    return next((_FOLDER / "node_modules").glob(pattern))


def claude_code(url, home, work):
    environment = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": KEY,
        "ANTHROPIC_MODEL": "local",
        "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
    }
    program = _program(f"@anthropic-ai/claude-code-linux-{_MACHINE}/claude")
    return [program, "-p", TASK, "--allowedTools", "Bash,Write,Edit,Read"], environment


def codex(url, home, work, model="local"):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
model = "{model}"
model_provider = "warmturn"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.warmturn]
name = "Warmturn"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "WARMTURN_API_KEY"
""")
    program = _program(f"@openai/codex-linux-{_MACHINE}/vendor/*/bin/codex")
    options = ["--skip-git-repo-check", "--sandbox", "workspace-write"]
    return [program, "exec", *options, TASK], {"WARMTURN_API_KEY": KEY}


def opencode(url, home, work):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": KEY},
        "models": {"local": {}},
    }
    config = {"provider": {"warmturn": provider}, "model": "warmturn/local"}
    (work / "opencode.json").write_text(json.dumps(config | {"share": "disabled"}))
    off = ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS")
    program = _program(f"opencode-linux-{_MACHINE}/bin/opencode")
    return [program, "run", TASK], {f"OPENCODE_DISABLE_{name}": "1" for name in off}


if __name__ == "__main__":
    install()
