"""The real Claude Code, Codex and opencode each finish a task, and every later turn is warm.

The model is a real checkpoint with a published template, whose weights make it say a script.
"""

import json
import socket
import subprocess
from functools import partial
from itertools import pairwise

import pytest

from tests.clients import programs
from tests.support.checkpoints import write_scripted
from tests.support.real_templates import real_templates, write_text_files
from tests.support.servers import serve
from warmturn.router.chat.tool_formats import find_tool_format

# A script is picked by the prompt's last character: a digit for each turn, or "#" without tools.
CUE = (
    "{%- if add_generation_prompt %}"
    "{{ messages | selectattr('role', 'eq', 'assistant') | list | length if tools else '#' }}"
    "{%- endif %}"
)
FILES = {f"{number}.txt": f"{number}\n" for number in range(1, 7)}


def shell(tool, key, numbers, **others):
    return [(tool, {key: f"echo {n} > {n}.txt", **others}) for n in numbers]


def claude_code_calls(work):
    """Claude Code rewrites these calls before it sends them back: it drops the `cd`, strips the
    line's end, and adds `replace_all`.
    """
    path = str(work / "3.txt")
    return [
        [("Bash", {"command": f"cd {work} && echo 1 > 1.txt"})],
        [("Write", {"file_path": path, "content": "three  \n"})],
        [("Read", {"file_path": path})],
        [("Edit", {"file_path": path, "old_string": "three", "new_string": "3"})],
        shell("Bash", "command", [2, 4], timeout=9000),
        shell("Bash", "command", [5, 6]),
    ]


def codex_calls(work):
    return [shell("exec_command", "cmd", numbers) for numbers in ([1], [2, 6], [3], [4], [5])]


def codex_patch_calls(work):
    patches = [f"*** Begin Patch\n*** Add File: {n}.txt\n+{n}\n*** End Patch\n" for n in (4, 5)]
    return [*codex_calls(work)[:3], *([("apply_patch", {"input": patch})] for patch in patches)]


def opencode_calls(work):
    return [shell("bash", "command", n, description="Writes") for n in ([1], [2, 6], [3], [4], [5])]


def write_model(folder, template, turns):
    """Each call is one token, so that a grammar never forces a token that is in no script."""
    source = real_templates()[template][0]
    write = find_tool_format("auto", source).write
    scripts = {"#": ["A title"]}
    for number, calls in enumerate([*turns, []]):
        text = f"Step {number}." if calls else "All six files are written."
        thought = [f"<think>\nTurn {number}", f" is next, of {number}.\n</think>\n\n{text}"]
        scripts[str(number)] = [*thought, *("\n" + write([call]) for call in calls)]
    phrases = [*scripts, *(phrase for script in scripts.values() for phrase in script)]
    ids = write_text_files(folder, template, phrases, tags_are_tokens=False)
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    tokens = [[ids[phrase] for phrase in (cue, *script)] for cue, script in scripts.items()]
    write_scripted(folder, tokens, vocab_size=size, max_position_embeddings=131072, **heads)
    write_text_files(folder, template, phrases, tags_are_tokens=False)
    (folder / "chat_template.jinja").write_text(source + CUE)
    return folder


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_nothink"])
@pytest.mark.parametrize(
    ("client", "calls"),
    [
        pytest.param(programs.claude_code, claude_code_calls, id="claude-code"),
        pytest.param(programs.codex, codex_calls, id="codex"),
        # Codex offers its patch tool, with a grammar, only to a model whose name it knows.
        pytest.param(partial(programs.codex, model="gpt-5.5"), codex_patch_calls, id="codex-patch"),
        pytest.param(programs.opencode, opencode_calls, id="opencode"),
    ],
)
def test_a_task_is_finished_and_every_later_turn_is_warm(tmp_path, client, calls, template):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run `make test-clients`"
    home, work = tmp_path / "home", tmp_path / "work"
    home.mkdir(), work.mkdir()
    turns = calls(work)
    flags = ["--served-model-name", "local", "gpt-5.5", "--api-key", programs.KEY]
    model = write_model(tmp_path / "model", template, turns)
    with serve(model, *flags, "--log-format=json", "--kv-tokens=262144") as server:
        api = server.api(programs.KEY)
        command, environment = client(api.url, home, work)
        done = subprocess.run(
            command,
            cwd=work,
            env=environment | {"HOME": str(home), "PATH": "/usr/bin:/bin"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert "All six files are written." in done.stdout, done.stdout + done.stderr
        assert {file.name: file.read_text() for file in work.glob("*.txt")} == FILES
        api.wait_idle()
        lines = [json.loads(line) for line in server.log.splitlines() if line.startswith("{")]
        assert not [line for line in lines if "status" in line]
        # A side request gets only a title and the end token.
        main = [line for line in lines if line.get("generated_tokens", 0) > 2]
        figures = [(x["prompt_tokens"], x["reused_tokens"], x["generated_tokens"]) for x in main]
        assert len(main) == len(turns) + 1
        for (prompt, _, reply), (_, reused, _) in pairwise(figures):
            assert reused >= prompt + reply - 1, figures
        assert api.json("/status")["cold_turns"] == []
    print("prompt, reused and generated tokens:", figures)
