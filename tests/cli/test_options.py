"""Flags, environment variables and config files."""

import shlex
import types

import pytest
import typer
from typer.testing import CliRunner

import warmturn.cli.main  # noqa: F401  (its commands define the known flags)
from warmturn.cli.options import commands, vllm
from warmturn.cli.options.children import to_arguments, to_environment
from warmturn.common.errors import StartupError
from warmturn.common.settings import (
    CommonSettings,
    EngineSettings,
    PoolAddresses,
    RouterSettings,
    SecuritySettings,
)


def parse(*arguments, env=None):
    """The settings and warnings, or else typer's own complaint."""
    app, parsed = typer.Typer(), types.SimpleNamespace()

    def command(
        common: CommonSettings,
        pools: PoolAddresses,
        engine: EngineSettings,
        router: RouterSettings,
        security: SecuritySettings,
    ) -> None:
        vars(parsed).update(
            common=common, pools=pools, engine=engine, router=router, security=security
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(commands, "_settings_by_command", dict(commands._settings_by_command))
        patch.setattr(
            commands, "show_warnings", lambda *args: setattr(parsed, "warnings", args[-1])
        )
        commands.settings_command(app)(command)
        result = CliRunner().invoke(app, list(arguments), env=env, catch_exceptions=False)
    return parsed if vars(parsed) else result.output


@pytest.fixture
def config(tmp_path):
    def config(text, encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return f"--config={tmp_path / 'config.yaml'}"

    return config


def test_the_command_line_beats_the_environment_which_beats_the_file(config):
    file = config(
        "version: 1\nmodel: file\nhost: file\nport: 1\nmax-model-len: 10\ndrain-seconds: 64\n"
    )
    parsed = parse(file, "--port", "3", env={"WARMTURN_PORT": "2", "WARMTURN_HOST": "env"})
    assert parsed.common == CommonSettings(
        model="file", host="env", port=3, max_model_len=10, drain_seconds=64
    )
    assert parsed.warnings == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_write_it(config, encoding):
    text = "# é\r\napi_key: 007\r\n--Decode-At: a:1\r\nprefill-at: [b:2, c:3]\r\nport:\r\n\r\n"
    parsed = parse(config(text, encoding))
    assert (parsed.common.port, parsed.router.api_key) == (8000, "007")
    assert parsed.pools == PoolAddresses(prefill_at=["b:2", "c:3"], decode_at=["a:1"])
    assert ["'port' is empty, and is ignored" in warning for warning in parsed.warnings] == [True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 1\nkv-token: 5", r"line 2: 'kv-token' is not a flag \(did you mean 'kv-tokens'"),
        ("port: 1\nport: 2", "line 2: 'port' is set twice"),
        ("tp: 1\ntensor-parallel-size: 2", "line 2: 'tensor-parallel-size' is set twice"),
        ("version: 2", "reads config version 1"),
        ("port: [1, 2]", "'port' takes one value"),
        ("port: {a: 1}", "takes a value or a list"),
        ("port: [1", "not valid YAML"),
        ("just words", "flag: value"),
        ("routing: sideways", "line 1: 'routing' takes one of"),
        ("port: 70000", "line 1: 'port' has a bad value"),
        ("host: a\n  b", "runs on into the next line"),
        ("api-key: !abc", "quote a value"),
        ("prot: 1\nhots: a", "2 settings cannot be used"),
    ],
)
def test_a_bad_file_is_explained(config, text, message):
    with pytest.raises(StartupError, match=message):
        parse(config(text))


def test_a_bad_value_names_its_flag():
    with pytest.raises(StartupError, match="--tpot-weight"):
        parse("--tpot-weight=nan")


@pytest.mark.parametrize("name", ["api-key", "cluster-token", "cluster-tls-ca", "revision"])
def test_an_empty_setting_that_guards_the_server_is_refused_wherever_it_is_written(config, name):
    variable = "WARMTURN_" + name.upper().replace("-", "_")
    for value in ("", '""', "' '", "null", "~", "[]", "# a comment"):
        with pytest.raises(StartupError, match=f"'{name}' is empty"):
            parse(config(f"{name}: {value}"))
    with pytest.raises(StartupError, match=f"{variable} is empty"):
        parse(env={variable: ""})
    with pytest.raises(StartupError, match=f"--{name} is empty"):
        parse(f"--{name}=")
    for following in ("--port=80", "-O3"):  # as after an unset shell variable
        with pytest.raises(StartupError, match=f"--{name} needs a value"):
            parse(f"--{name}", following)


@pytest.mark.parametrize(
    "variable", ["WARMTURN_APIKEY", "WARMTURN_API_KEYS", "WARMTRUN_API_KEY", "WARM_TURN_API_KEY"]
)
def test_a_misspelt_key_stops_the_start(variable):
    with pytest.raises(StartupError, match="did you mean WARMTURN_API_KEY") as raised:
        parse(env={variable: "hunter2"})
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("env", "warning"),
    [
        ({"WARMTURN_ROUTNG": "pd"}, "did you mean WARMTURN_ROUTING"),
        ({"WARMTURN_MAX_CONCURRENCY": "4"}, "is for `warmturn bench`"),
        ({"WARMTURN_SEED": "4"}, "is vLLM's"),
        ({"VLLM_API_KEY": "hunter2"}, "no key is needed; set WARMTURN_API_KEY"),
        ({"WARMTURN_API_KEY": "${KEY}"}, "nothing expanded"),
    ],
)
def test_a_doubtful_variable_gets_a_warning(env, warning):
    assert [warning in each for each in parse(env=env).warnings] == [True]


def test_a_secret_read_from_a_file_may_end_with_a_newline():
    parsed = parse(env={"WARMTURN_CLUSTER_TOKEN": "token\n", "WARMTURN_API_KEY": "key\r\n"})
    assert (parsed.security.cluster_token, parsed.router.api_key) == ("token", "key")


def test_the_variables_of_a_kubernetes_service_are_not_settings():
    env = {"WARMTURN_ROUTER_SERVICE_HOST": "a", "WARMTURN_ROUTER_PORT": "tcp://a:1"}
    assert parse(env=env).warnings == []


@pytest.mark.parametrize(
    ("key", "value", "group", "field", "expected"),
    [
        ("log-level", "INFO", "common", "log_level", "info"),
        ("LOG_LEVEL", "warn", "common", "log_level", "warning"),
        ("routing", "LOCAL", "router", "routing", "local"),
        ("max-model-len", "32k", "common", "max_model_len", 32_000),
        ("max_model_len", "32K", "common", "max_model_len", 32_768),
        ("tensor-parallel-size", "2", "engine", "tp", 2),
        ("no-enable-prefix-caching", "true", "engine", "enable_prefix_caching", False),
        ("enable-prefix-caching", "OFF", "engine", "enable_prefix_caching", False),
        ("dtype", "half", "engine", "dtype", "float16"),
        ("model", "a/b", "common", "model", "a/b"),
        ("revision", "0123", "common", "revision", "0123"),
    ],
)
def test_every_source_takes_the_same_spellings(config, key, value, group, field, expected):
    variable = "WARMTURN_" + key.upper().replace("-", "_")
    for parsed in (
        parse(f"--{key}", value),
        parse(config(f"{key}: {value}")),
        parse(env={variable: value}),
    ):
        assert getattr(getattr(parsed, group), field) == expected


def test_a_pasted_vllm_line_works_and_is_told_what_is_ignored():
    line = """--model a/b --revision v1 --dtype half -tp 2 --enable-auto-tool-choice
        --reasoning-parser qwen3 --trust-remote-code --pipeline-parallel-size 1"""
    parsed = parse(*shlex.split(line))
    assert (parsed.common.model, parsed.common.revision) == ("a/b", "v1")
    assert (parsed.engine.dtype, parsed.engine.tp) == ("float16", 2)
    assert [warning.split()[0] for warning in parsed.warnings] == [
        "--enable-auto-tool-choice",
        "--reasoning-parser",
        "--trust-remote-code",
        "--pipeline-parallel-size",
    ]


@pytest.mark.parametrize("name", ["awq", "GPTQ_Marlin", "compressed-tensors", "modelopt", "mxfp4"])
def test_vllms_names_for_a_checkpoints_format_round_nothing(name):
    parsed = parse("a/b", "-q", name)
    assert parsed.engine.quantization == "none"
    (warning,) = parsed.warnings
    assert f"{name} is ignored: the checkpoint gives its own format" in warning


def test_vllm_flags_that_would_change_the_server_are_refused_together():
    with pytest.raises(StartupError, match=r"(?s)--ssl-keyfile.*TLS proxy.*--enable-lora.*merge"):
        parse("a/b", "--ssl-keyfile", "key.pem", "--enable-lora")


def test_no_flag_of_ours_is_also_listed_as_vllms_alone():
    ours = {name for setting in commands._settings_by_command["serve"] for name in setting.names}
    assert ours & vllm.FLAGS.keys() == set()


def test_settings_survive_the_trip_to_a_child_with_secrets_off_the_command_line():
    settings = [
        CommonSettings(model="a b", port=0),
        PoolAddresses(decode_at=["a:1", "b:2"]),
        RouterSettings(served_model_name=["-odd", "two words"], routing="pd", api_key="hunter2"),
    ]
    parsed = parse(*to_arguments(settings), env=to_environment(settings))
    assert [parsed.common, parsed.pools, parsed.router] == settings
    assert "hunter2" not in " ".join(to_arguments(settings))
