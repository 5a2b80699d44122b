"""The spellings of flags, and files of them."""

import pytest

import compiled_lora
from compiled_lora import ConfigError
from compiled_lora.api.vllm_options.flags import ALIASES
from compiled_lora.cli import build_parser, main
from compiled_lora.cli.flags import engine_settings
from compiled_lora.cli.parser import VLLM_TABLE, flag_of
from tests.cli.launching import configs
from tests.release.test_interface import COMMANDS, SETTINGS

NGRAM = """--speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'"""


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("m --max_model_len=9 --no_enable_lora", "m --max-model-len 9 --no-enable-lora"),
        ("m --served_model_name=a_b --lora_root a_b", "m --served-model-name a_b --lora-root a_b"),
        ("m -tp 2 -q=fp8 -pp 1", "m --tensor-parallel-size 2 --quantization fp8"),
        ("m --max-model-len 32k", "m --max-model-len 32000"),
        ("m --max-model-len 32K", "m --max-model-len 32768"),
        ("m --max-model-len 32.3k", "m --max-model-len 32300"),
        ("m --kv_cache_memory 1G", f"m --kv-cache-memory-bytes {2**30}"),
        ("m --max-model-len -1 --quantization None --no-enforce-eager", "m"),
        ("m --max-model-len auto -O 3 -O=1 --cudagraph-capture-sizes 1 2", "m"),
        ("--served-model-name a --enable-chunked-prefill m", "m --served-model-name a"),
        ("--served-model-name a --model m", "m --served-model-name a"),
        ("--seed 1 -- m", "m --seed 1"),
        ("m -sc.method ngram --speculative_config.num_speculative_tokens=3", f"m {NGRAM}"),
        (f"m -sc.num_speculative_tokens 3 {NGRAM.replace('3', '4')}", f"m {NGRAM}"),
        ("m --spec-method ngram --spec-tokens 3", f"m {NGRAM}"),
        (
            "m --hf-overrides.a.b 1k --hf-overrides.c+ x,y --rope-scaling.factor 2.5",
            """m --hf-overrides '{"a": {"b": 1000}, "c": ["x", "y"], """
            """"rope_scaling": {"factor": 2.5}}'""",
        ),
        (
            """m --lora-modules '{"name": "a", "path": "b", "is_3d_lora_weight": true}'""",
            "m --lora-modules a=b",
        ),
        ("m --max-num-queued-reqs 5", "m --max-queued-requests 5"),
        ("m --device-memory-utilization 0.5", "m --gpu-memory-utilization 0.5"),
    ],
)
def test_two_spellings_of_one_line(theirs, ours):
    first, second = configs(f"serve {theirs}"), configs(f"serve {ours}")
    assert (first.engine, first.http) == (second.engine, second.http)
    assert first.serving._replace(engine_settings={}) == second.serving._replace(engine_settings={})


def test_a_value_that_looks_like_a_flag_is_left_alone():
    options = build_parser().parse_args(["generate", "m", "--prompt", "--max_model_len is 3"])
    assert options.prompt == ["--max_model_len is 3"]


def test_every_flag_of_the_table_parses_at_its_idle_value(caplog):
    words = []
    for name, option in VLLM_TABLE.items():
        if isinstance(value := option.idle[0], bool):
            words.append(flag_of(name if value else f"no_{name}"))
        else:
            words.append(f"{flag_of(name)}={value[0] if value and type(value) is list else value}")
    # Empty lists cannot be typed.
    line = ["warmup", "m", *(word for word in words if not word.endswith("[]"))]
    assert engine_settings(build_parser().parse_args(line)) == {}
    assert caplog.messages == []


def test_every_short_form_leads_to_a_flag():
    parser = build_parser()
    for short in ALIASES:
        assert short not in parser.parse_known_args(["serve", "m", short, "1"])[1]


@pytest.mark.parametrize("command", ["serve m", "generate m --prompt p"])
def test_released_abbreviations_keep_their_meaning(command):
    forms = {flag.split("=")[0].split()[0]: flag for flag in COMMANDS[command].split("; ")}
    forms |= {"--enforce-eager": "--enforce-eager"}
    for name, default in SETTINGS.items():
        for flag in map(flag_of, [name, f"no_{name}"] if isinstance(default, bool) else [name]):
            forms[flag] = flag if isinstance(default, bool) else f"{flag} 1"
    parser = build_parser()
    for flag, form in forms.items():
        others = [other for other in (*forms, "--help", "--input") if other != flag]
        expected = parser.parse_args(f"{command} {form}".split())
        for end in range(3, len(flag)):
            if not any(other.startswith(flag[:end]) for other in others):
                line = f"{command} {form.replace(flag, flag[:end])}"
                assert parser.parse_args(line.split()) == expected, line


def printed(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(arguments)
    return capsys.readouterr().out


def test_the_version_and_the_help(capsys):
    assert printed(capsys, "--version") == f"{compiled_lora.__version__}\n"
    text = printed(capsys, "serve", "--block-size", "16", "--help")
    assert "--ssl-certfile" in text
    assert "--block-size" not in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-model-len 1.5K", "--max-model-len: '1.5K' is not an integer, or a size"),
        ("--max-num-seqs auto", "max_num_seqs must be an integer, not 'auto'"),
        ("--no-such_flag", "unrecognized arguments: --no-such_flag"),
        ("--no-block-size", "unrecognized arguments: --no-block-size"),
        ("--dtype.a 1", "unrecognized arguments: --dtype.a"),
        ("--block-size", "--block-size: expected one argument"),
        ("--hf-overrides 1 --hf-overrides.a 1", "hf_overrides has no key a"),
        ("--model a --model b", "--model is given twice"),
        ("--middleware a.b", "--middleware is not supported"),
        ("-dp 2", "--data-parallel-size other than 1 is not supported: use serve's --replicas"),
        ("--ssl-keyfile k", "need --ssl-certfile"),
        ("--ssl-certfile c --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("--allowed-origins https://a.test/", "with no path, not 'https://a.test/'"),
        ("--allowed-origins [*]", "--allowed-origins: it is not JSON"),
        ("--allowed-headers [1]", "is not a list of strings"),
        ("--root-path https://a.test/llm", "--root-path must be a path"),
        ("--root-path /v1/", "--root-path must not be /v1"),
        ("--timeout-keep-alive -1", "must be at least 0"),
        ("--replicas 2 --ssl-certfile c", "--ssl-certfile is not supported with --replicas"),
        ("--replicas 2 --uds s", "--uds is not supported with --replicas"),
        ("--replicas 2 --timeout-keep-alive 5", "--timeout-keep-alive, or"),
    ],
)
def test_a_bad_line_gets_one_line(flags, message, capsys, monkeypatch):
    monkeypatch.setattr("compiled_lora.server.run.serve", None)
    monkeypatch.setattr("compiled_lora.server.cluster.serve_replicas", None)
    with pytest.raises(SystemExit) as stop:
        main(["serve", "m", *flags.split()])
    (line,) = (capsys.readouterr().err or stop.value.code).splitlines()
    assert message in line


def test_http_flags_and_their_defaults(monkeypatch):
    http = configs("serve m").http
    assert (http.cors, http.tls, http.root_path, http.has_openapi) == (None, None, "", True)
    assert not configs("serve m --disable-fastapi-docs").http.has_openapi
    monkeypatch.setenv("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "600")
    assert configs("serve m").http.keep_alive_seconds == 600
    assert configs("serve m --timeout-keep-alive 0").http.keep_alive_seconds == 0
    monkeypatch.setenv("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "5s")
    with pytest.raises(ConfigError, match="VLLM_HTTP_TIMEOUT_KEEP_ALIVE must be whole seconds"):
        configs("serve m")


FILE = """\
model: from-file
revision: 1.10
max_model_len: 32K
tokenizer:
enable-prefix-caching: false
allow-runtime-lora-updating: false
enable-chunked-prefill: true
api-key: 0123
hf-overrides:
  rope_theta: 5.0
speculative-config.method: ngram
spec-tokens: 3
allowed-origins: ["*"]
lora-modules:
  - a=b
  - {name: c, path: d}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_holds_flags(tmp_path, encoding):
    (path := tmp_path / "c.yaml").write_text(FILE, encoding, newline="\r\n")
    line = f"""serve from-file --revision 1.10 --max-model-len 32768 --no-enable-prefix-caching
        --api-key 0123 --hf-overrides.rope_theta 5.0 {NGRAM} --allowed-origins *
        --lora-modules a=b c=d"""
    assert configs(f"serve --config {path}") == configs(line)


def test_the_line_overrides_the_file(tmp_path):
    (path := tmp_path / "c.yaml").write_text(FILE)
    flags = f"--enable-prefix-caching --lora-modules e=f --config={path} --hf-overrides.a 1"
    expected = {"model": "m", "enable_prefix_caching": True, "adapters": {"e": "f"}}
    expected |= {"hf_overrides": {"rope_theta": 5.0, "a": 1}, "max_model_len": 32768}
    for line in (f"serve m {flags}", f"serve {flags} --model m"):
        assert configs(line).pick(expected) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read --config .*No such file"),
        ("", "it must hold flags as `name: value`"),
        ("port: [1", "cannot read --config .*line 1"),
        ("port: 1\nmax-model-length: 2", "c.yaml, line 2: there is no flag 'max-model-length'"),
        ("max-loras: 1\nmax_loras: 2", "line 2: --max-loras is given twice"),
        ("config: other.yaml", "there is no flag 'config'"),
        ("enforce-eager: 'false'", "--enforce-eager is true or false"),
        ("dtype: [a, b]", "--dtype takes one value"),
        ("hf-overrides: {a: !!python/name:os.getcwd ''}", "cannot read --config"),
        ("nnodes: 2", "--nnodes other than 1 is not supported"),
    ],
)
def test_a_bad_config_file(tmp_path, text, message):
    if text is not None:
        (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message) as refusal:
        configs(f"serve m --config {tmp_path / 'c.yaml'}")
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("flag", ["--lora-root ", "--lora-modules a="])
def test_a_url_with_a_password_is_refused_before_anything_starts(flag):
    with pytest.raises(ConfigError, match=f"{flag.split()[0]} is refused: .*password") as refusal:
        configs(f"serve model {flag}s3://me:hunter2@bucket/a")
    assert "hunter2" not in str(refusal.value)
