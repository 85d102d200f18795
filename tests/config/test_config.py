"""Configs as people write them."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hostler.config import Address, ConfigError, ModelSettings, ServerSettings, Settings, VariantSettings, load_settings
from hostler.config.reader import keys_of, with_sources
from hostler_backends.models.source import Repo
from support import files

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "config.example.yaml"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_settings(tmp_path / "c.yaml")

    return read


def test_the_example_passes_the_check(lab):
    result = lab.command("check", "--config", EXAMPLE)
    assert result.returncode == 0
    assert re.search(r"tiny .*SmolLM2-135M-Instruct \(will be downloaded\)", result.stdout)


def test_the_example_with_everything_switched_on(read, monkeypatch):
    monkeypatch.setenv("HOSTLER_KEY", "one")
    monkeypatch.setenv("STUDIO_KEY", "two")
    settings = read(EXAMPLE.read_text().replace("\n#-", "\n"))
    mlx, gguf, remote = settings.models["qwen3-8b"].variants
    assert (settings.api_keys, settings.servers["studio"].api_key) == (("one",), "two")
    assert (mlx.source, mlx.context, mlx.idle_unload) == (Repo("mlx-community/Qwen3-8B-4bit"), 32768, 900)
    assert (gguf.source, gguf.args) == (Path.home() / "models/Qwen3-8B-Q4_K_M.gguf", ("--flash-attn", "on"))
    assert (remote.server, remote.model, remote.format) == ("studio", "Qwen3-8B-MLX-4bit", "mlx")
    assert settings.models["custom"].variants[0].command[-1] == "${PORT}"


def test_the_manual_has_every_key():
    manual = (ROOT / "docs/configuration.md").read_text()
    keys = {key for kind in (Settings, ModelSettings, VariantSettings, ServerSettings) for key in keys_of(kind)}
    assert {key for key in keys if f"| `{key}` |" not in manual} == set()


def test_where_the_config_comes_from(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("HOSTLER_CONFIG", raising=False)
    assert load_settings(None) == Settings()
    (tmp_path / ".config/hostler").mkdir(parents=True)
    (tmp_path / ".config/hostler/config.yml").write_text("listen: 9")
    assert load_settings(None).listen.port == 9
    for port, name in enumerate((".config/hostler/config.yaml", "named", "given")):
        (tmp_path / name).write_text(f"listen: {port}")
    assert load_settings(None).listen.port == 0
    monkeypatch.setenv("HOSTLER_CONFIG", "~/named")
    assert load_settings(None).listen.port == 1
    assert load_settings(tmp_path / "given").listen.port == 2
    with pytest.raises(ConfigError, match="No such file"):
        load_settings(tmp_path / "absent")


def test_a_variant_overrides_its_model_which_overrides_the_defaults(read):
    text = "defaults: {parallel: 1, replicas: 2, context: 64}\n"
    text += "models: {m: {parallel: 2, replicas: 3, variants: [{source: a, parallel: 3}, b]}}"
    values = [(each.parallel, each.replicas, each.context) for each in read(text).models["m"].variants]
    assert values == [(3, 3, 64), (2, 3, 64)]


def test_task_and_wired(read):
    variants = read("models: {m: {task: Embed, variants: [a, {source: b, wired: no}]}}").models["m"].variants
    assert [(each.task, each.wired) for each in variants] == [("embed", True), ("embed", False)]
    with pytest.raises(ConfigError, match="'sing' is not a choice here"):
        read("models: {m: {source: a, task: sing}}")


def test_nothing_is_silently_retyped(read, tmp_path):
    settings = read(
        "api_keys: 0123\nmodels:\n  1.10: {source: ./no, aliases: yes, args: [on, 1e3, 010], env: {A: 1.0}}"
    )
    (variant,) = settings.models["1.10"].variants
    assert (settings.api_keys, settings.models["1.10"].aliases) == (("0123",), ("yes",))
    assert (variant.source, variant.args, variant.env) == (tmp_path / "no", ("on", "1e3", "010"), {"A": "1.0"})


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("idle_unload: 90", 90),
        ("idle_unload: 1h 30m", 5400),
        ("idle_unload: 2 Minutes", 120),
        ("idle_unload: never", float("inf")),
        ("memory: 1.5 GiB", 3 * 2**29),
        ("memory: 2GB", 2 * 10**9),
        ("context: 32k", 32768),
        ("context: 32,768", 32768),
        ("preload: Yes", True),
        ("preload: 1", True),
        ("idle_unload: 1 hour and 30 minutes", 5400),
        ("idle_unload: 1,800 s", 1800),
        ("idle_unload: 1w", 604800),
        ("idle_unload: forever", float("inf")),
        ("memory: 2 gigabytes", 2 * 10**9),
        ("memory: 1,024 MiB", 2**30),
        ("context: auto", None),
        ("args: [--flash-attn on, '--alias a', -t 4]", ("--flash-attn", "on", "--alias a", "-t", "4")),
        ("args:\n  - -v\n  -\n  - ''", ("-v", "", "")),
        ("args: [--prompt, -v means more, \u00abUser\u00bb]", ("--prompt", "-v means more", "\u00abUser\u00bb")),
        ("args: -a \\\n    -b 'c \\ d'", ("-a", "-b", "c \\ d")),
        ("args: |\n    -a \\\n    -b", ("-a", "-b")),
        ("args: -k '{\"a\":false}'", ("-k", '{"a":false}')),
        ("args: [sh, -c, $HOME/run]", ("sh", "-c", "$HOME/run")),
        ("env: export A=1 B='c d'", {"A": "1", "B": "c d"}),
        ("env:\n    T: |\n      a\n      \tb\n", {"T": "a\n\tb\n"}),
        ("args: [ssh, box, run, $HOME/m]", ("ssh", "box", "run", "$HOME/m")),
        ("args: --re '$END' -p '${T:-4}'", ("--re", "$END", "-p", "${T:-4}")),
        ('args:\n  - -ot "a=CPU"\n  - --lora-scaled a 0.5', ("-ot", "a=CPU", "--lora-scaled", "a", "0.5")),
        ("env: {LD_LIBRARY_PATH: $ORIGIN/../lib}", {"LD_LIBRARY_PATH": "$ORIGIN/../lib"}),
        ("env: A=a=1,b=2", {"A": "a=1,b=2"}),
        ("context: 1_6384", 16384),
        ("env: [A=--lora=~/x]", {"A": f"--lora={Path.home()}/x"}),
        ("env: [A=b=c, B=~/x]", {"A": "b=c", "B": str(Path.home() / "x")}),
        ("args: -t 4 --alias 'a b'", ("-t", "4", "--alias", "a b")),
        ("args: ['$${HOME}']", ("${HOME}",)),
    ],
)
def test_usual_spellings(read, line, expected):
    assert getattr(read(f"defaults:\n  {line}").defaults, line.partition(":")[0]) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "api_keys: ['a${b-9Xq', \"$ECRET_KEY9\", 'a,b', 'no', -abc]",
            ("a${b-9Xq", "$ECRET_KEY9", "a,b", "no", "-abc"),
        ),
        ("allowed_hosts: http://box:7420/v1 other", ("box:7420", "other")),
        (
            "allowed_origins: [chat.example, 'https://a/b', '*']",
            ("http://chat.example", "https://chat.example", "https://a", "*"),
        ),
        ("allowed_hosts: .ts.net", ("*.ts.net",)),
        (
            "allowed_origins: [a/app, 'b:*', 'https://c:443', 'http://d:443']",
            ("http://a", "https://a", "http://b:*", "https://b:*", "https://c", "http://d:443"),
        ),
        ("discover: none", None),
    ],
)
def test_usual_spellings_at_the_top(read, line, expected):
    assert getattr(read(line), line.partition(":")[0]) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_files_anchors_and_empty_sections(read, encoding):
    text = "x-base: &base {parallel: 2}\t\r\nservers:\r\nlisten: '[::1]:1'\r\n"
    text += "models:\r\n  \u00e9:\r\n    <<: *base\r\n    source: a\r\n"
    settings = read(text.encode(encoding))
    assert (settings.listen, settings.models["\u00e9"].variants[0].parallel) == (Address("::1", 1), 2)
    assert replace(read("# nothing\n"), file=None) == Settings()


CLEAN = """
models:
  m:
    aliases: [a, b]
    prefer: [mlx, gguf]
    variants:
      - source: My Models/m.gguf # café
        parallel: 2
"""


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("  ", "\t"),
        CLEAN.replace("        p", "\t\t\t\0p").replace("  ", "\t").replace("\0", "  "),
        CLEAN.replace(": ", ":\t").replace(" #", "\t\t#").replace("- ", "-\t").replace(", ", ",\t"),
        CLEAN.replace("  ", "\xa0\xa0").replace(": ", "\xa0:\xa0"),
        CLEAN.replace("    aliases", "\taliases"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\xa0\n"),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("[", "").replace("]", ""),
        f"---{CLEAN}...",
    ],
    ids=[
        "tabs",
        "tabs then spaces",
        "inner tabs",
        "pasted",
        "one tab",
        "CR",
        "trailing blanks",
        "UTF-16 BE",
        "cp1252",
        "no brackets",
        "markers",
    ],
)
def test_however_it_was_saved_it_means_the_same(read, saved):
    assert read(saved).models == read(CLEAN).models


@pytest.mark.parametrize("style", ["|", ">", "|-", "> # A comment of YAML's."])
@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["# --mlock", "--port 1"], ["--port", "1"]),
        (["-t 4 # It's \u2014all \u201cfine\u201d && $HOME ${UNSET}", "-v"], ["-t", "4", "-v"]),
        (["-a \\", "  # --mlock \\", "-b \\ ", "-c"], ["-a", "-b", "-c"]),
        (["#", "-a", "# -a", "", "-b\t#\tc", "-c\xa0#\xa0d"], ["-a", "-b", "-c"]),
        (["--color=#fff a#b ''#c"], ["--color=#fff", "a#b", "#c"]),
        (["\"#x\" 'a # b' \\#y a\\ #b"], ["#x", "a # b", "#y", "a #b"]),
        (['a\\" # b"', "-c"], ['a"', "-c"]),
    ],
)
def test_a_command_drops_comments_as_a_shell_would(read, style, lines, words):
    block = "".join(f"      {line}\n" for line in ["srv", *lines])
    settings = read(f"models:\n  m:\n    command: {style}\n{block}")
    assert settings.models["m"].variants[0].command == ("srv", *words)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("args: '--stop ### --color #fff'", ("--stop", "###", "--color", "#fff")),
        ('args: "-a # one\n    # -b\n    -c"', ("-a", "-c")),
        ('args: "-a # one\\n-c"', ("-a", "-c")),
        ("args: >\n    -p 'a\n    #b' # c\n    -d", ("-p", "a #b", "-d")),
        ("args: |\n    # -v", ()),
        ("args: ['#x', '-a # b']", ("#x", "-a # b")),
        ("env: |\n    A=#1 # Or this, B=2\n    # C=3\n    D='#4'", {"A": "#1", "D": "#4"}),
        ("env: ['A=1 # b']", {"A": "1 # b"}),
        ("env:\n    A: |\n      # Title\n", {"A": "# Title\n"}),
    ],
)
def test_only_a_line_of_args_or_env_has_comments(read, line, expected):
    assert getattr(read(f"defaults:\n  {line}").defaults, line.partition(":")[0]) == expected


def test_a_comment_in_a_command_may_be_in_another_encoding(read):
    text = "models:\n  m:\n    command: |\n      srv # caf\u00e9\n      -v"
    assert read(text.encode("latin-1")).models["m"].variants[0].command == ("srv", "-v")


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=["LF", "CRLF", "CR"])
@pytest.mark.parametrize("indent", ["  ", "\t", "\xa0\xa0"], ids=["spaces", "tabs", "no-break spaces"])
@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["|", "User: "], "User: \n"),
        (["|-", "a\t", "  ", "b\xa0"], "a\t\n  \nb\xa0"),
        (["|-", "a", "\tb", "\xa0c,\xa0d\xa0e"], "a\n\tb\n\xa0c,\xa0d\xa0e"),
        (["|-", "    ", "a"], "\na"),
        ([">-", "a ", "b"], "a  b"),
        (['"a,\xa0b\xa0: c\xa0d "'], "a,\xa0b\xa0: c\xa0d "),
        (["'\xa0a\tb-\xa0'"], "\xa0a\tb-\xa0"),
        (["a\tb,\xa0c"], "a\tb,\xa0c"),
    ],
)
def test_a_value_arrives_as_written(read, line_end, indent, lines, expected):
    value = f"\n{indent * 3}".join(lines)
    text = f"defaults:\n{indent}env:\n{indent * 2}A: {value}\n"
    assert read(text.replace("\n", line_end)).defaults.env == {"A": expected}


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ("-p \"a,\xa0b\" 'c\xa0d\te'", ("-p", "a,\xa0b", "c\xa0d\te")),
        ("|\n    -p 'User: \n    Bot: '", ("-p", "User: \nBot: ")),
        ("|\n    -a \\\xa0\n    \xa0\xa0-b\xa0\n", ("-a", "-b")),
        ("-p a\\ \\ b", ("-p", "a  b")),
        ("\n  - --threads\t8\n  - -p 'a,\xa0b'", ("--threads", "8", "-p", "a,\xa0b")),
    ],
)
def test_an_argument_arrives_as_written(read, args, expected):
    assert read(f"defaults:\n  args: {args}").defaults.args == expected


def test_a_variable_added_to_the_services_file_is_seen_at_the_next_reading(read, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(ConfigError, match="LATER is not set"):
        read("api_keys: ${LATER}")
    (tmp_path / ".config/hostler").mkdir(parents=True)
    (tmp_path / ".config/hostler/env").write_text("LATER=k")
    assert read("api_keys: ${LATER}").api_keys == ("k",)


def test_an_argument_can_name_a_file_beside_the_config(read, tmp_path):
    for name in ("serve.py", "plain"):
        (tmp_path / name).touch()
    (tmp_path / "qwen2.5").mkdir()
    (variant,) = read("models: {m: {command: python serve.py plain ./absent qwen2.5 ./qwen2.5}}").models["m"].variants
    script, folder = str(tmp_path / "serve.py"), str(tmp_path / "qwen2.5")
    assert variant.command == ("python", script, "plain", "./absent", "qwen2.5", folder)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nlisen: x", r"2: lisen: unknown key. Did you mean `listen`\?"),
        (
            "models:\n  m:\n    variants:\n      - source: a\n        replica: 2",
            r"5: models.m.variants\[0\].replica: .*`replicas`",
        ),
        ("context: 5", "1: context: this key belongs under `defaults`"),
        ("listen: 1\nlisten: 2", "2: listen: is already set on line 1"),
        ("listen: localhost", "1: listen: .*localhost:7420"),
        ("defaults:\n  parallel: 0", "2: defaults.parallel: .* from 1 to"),
        ("defaults:\n  context: 32.000", "2: defaults.context: .*whole number"),
        ("defaults:\n  engine: llama_server", r"2: defaults.engine: .*Did you mean `llama-server`\?"),
        ("defaults:\n  idle_unload: soon", "2: defaults.idle_unload: .*like 30s"),
        ("defaults:\n  idle_unload: 0", "2: defaults.idle_unload: .*never"),
        ("memory: 24", "1: memory: .*Give it a unit"),
        ("api_keys: ['${NOT_SET_ANYWHERE}']", r"1: api_keys\[0\]: .*NOT_SET_ANYWHERE is not set"),
        ("api_keys:", "1: api_keys: is empty"),
        ("api_keys: [${KEY}]", "1: api_keys: not valid YAML.*quotes"),
        ("models:\n  m:\n\tsource: a", "3: is indented with a tab, and other lines with spaces"),
        ("\r\rlisen: x", "3: lisen"),
        ("```yaml\nlisten: 1\n```", "1: not valid YAML.*Remove this line"),
        ("api_keys: $MY_KEY", r"1: api_keys: only \$\{NAME\} reads"),
        ("api_keys: ${KEY:-x}", r"1: api_keys: only \$\{NAME\} reads"),
        ("models: {m: $HOME/m.gguf}", r"1: models.m: only \$\{NAME\} reads"),
        ("api_keys: !env KEY", "1: api_keys: has a YAML tag"),
        ("allowed_hosts: [\u201cbox\u201d]", r"1: allowed_hosts\[0\]: begins with a curly quote"),
        ("allowed_hosts:\n  -a\n  -b", "1: allowed_hosts: looks like a list"),
        ("api_keys:\n  -abc", "1: api_keys: looks like a list"),
        ("api_keys: false", r"1: api_keys: would be the key itself.*\[\]"),
        ("api_keys: k1,k2", "1: api_keys: looks like several keys"),
        ("api_keys: $BOXKEY", "1: api_keys: only"),
        ('api_keys: ["$HOME"]', r"1: api_keys\[0\]: only"),
        ('api_keys: ["$BOX_KEY"]', r"1: api_keys\[0\]: would be the key itself"),
        ('servers: {a: {url: "http://a", api_key: "${env:K}"}}', "1: servers.a.api_key: would be the key itself"),
        ("allowed_hosts: a\n  - b", "1: allowed_hosts: mixes a value with a list"),
        ("defaults:\n  env: A=1, B=2", "2: defaults.env: has a , or ;"),
        ('defaults:\n  args:\n  - --kw {"a":1}', r"3: defaults.args\[0\]: holds JSON"),
        ("defaults: {args: [\u2013port]}", r"1: defaults.args\[0\]: has a long dash"),
        ("api_key: k", r"1: api_key: this key belongs.*`api_keys`\?"),
        ("models: {m: {command: srv --port=$PORT}}", "1: models.m.command: only"),
        ("defaults: {env: {A: $HOME/x}}", "1: defaults.env.A: only"),
        ("defaults: {env: {CUDA_VISIBLE_DEVICES: 0,1}}", "1: defaults.env.1: .*quotes"),
        ('defaults:\n  args: -k {"a":false}', "2: defaults.args: holds JSON"),
        ("defaults:\n  args: -t 4 \u2014jinja", "2: defaults.args: has a long dash"),
        ("defaults:\n  args: -a \u201cb c\u201d", "2: defaults.args: has a curly quote"),
        ("models:\n  m: a.gguf\n  context: 4096", "3: models.context: this key belongs under `defaults`"),
        ("servers:\n  url: http://a\n  api_key: k", "3: servers.api_key: this key belongs on an entry"),
        ("swap_after: 0,125s", "1: swap_after: .*not a duration"),
        ("{\\rtf1\\ansi", "1: is rich text"),
        ("discover: ~/a, ~/b", "1: discover: looks like several folders"),
        ("memory: 1,5 GiB", "1: memory: .*not a size"),
        ("swap_after: 1:30", "1: swap_after: .*not a duration"),
        ("defaults: {env: [A]}", r"1: defaults.env\[0\]: .*NAME: value"),
        ("models:\n  - m", "1: models: expected `key: value`"),
        ("models:\n  m:", "2: models.m: has no variant"),
        ("models:\n  m: {source: a, command: b}", "2: models.m: has both"),
        ("models:\n  m: {command: a && b}", "2: models.m.command: no shell"),
        ("models:\n  m: {server: stdio}\nservers: {studio: 'http://x'}", r"2: models.m.server: .*`studio`\?"),
        ("models:\n  a: x\n  b: {source: y, aliases: a}", "3: models.b.aliases: 'a' already means"),
        ("servers:\n  s: studio:8000", "2: servers.s: is not an http"),
        ("servers:\n  s: {api_key: k}", "2: servers.s: needs a `url`"),
        ("version: 2\nnew_key: 1", "1: version: .*Upgrade"),
        ("defaults: &a\n  <<: *a", ".*merges itself"),
        ("defaults:\n  args: -t\xa04", "2: defaults.args: holds a no-break space"),
        ("defaults:\n  args: >\n    -a\n    -t\xa04\n    -b", "4: defaults.args: holds a no-break space"),
        ("models:\n  m: My\xa0Models/m.gguf", "2: models.m: holds a no-break space"),
        ("models:\n  m:\n    command: |\n      # srv", "3: models.m.command: is empty"),
        ("swap_after: 1h30", "1: swap_after: .*not a duration"),
        (b"\nmodels: {m: caf\xe9}", "2: is not UTF-8"),
    ],
)
def test_an_error_names_the_file_the_line_the_key_and_the_fix(read, text, message):
    with pytest.raises(ConfigError, match=r"c\.yaml:" + message):
        read(text)


@given(st.data())
def test_a_mangled_config_is_read_or_explained(tmp_path, data):
    text = EXAMPLE.read_text().replace("\n#-", "\n").replace("${", "$${")
    at = data.draw(st.integers(0, len(text)))
    insert = data.draw(st.text(":-[]{}&*!|>'\"%@ \t\n\0~?,ax1", max_size=4))
    (tmp_path / "c.yaml").write_text(text[:at] + insert + text[at + data.draw(st.integers(0, 30)) :])
    try:
        outcome = load_settings(tmp_path / "c.yaml")
    except ConfigError as error:
        outcome = re.match(r".*c\.yaml:\d+: ", str(error))
    assert outcome


def test_sources_of_one_model_share_a_name():
    settings = with_sources(Settings(), ["mlx-community/Qwen3-8B-4bit", "/m/Qwen3-8B-Q4_K_M.gguf", "a/B-GGUF:Q8_0"])
    assert {name: len(model.variants) for name, model in settings.models.items()} == {"qwen3-8b": 2, "b": 1}
    assert settings.models["b"].variants[0].source == Repo("a/B-GGUF", "Q8_0")


@pytest.mark.parametrize("command", ["check", "serve"])
def test_a_command_reports_a_bad_config_in_one_line(lab, command):
    (lab.folder / "bad.yaml").write_text("modles: {}")
    result = lab.command(command, "--config", "bad.yaml")
    assert (result.returncode, result.stderr) == (
        1,
        "hostler: bad.yaml:1: modles: unknown key. Did you mean `models`?\n",
    )


def test_check_takes_the_format_from_the_content_and_names_what_is_wrong(lab):
    files.gguf(lab.folder / "weights.bin")
    (lab.folder / "page.gguf").write_text("<html>")
    text = "models:\n  a: {source: weights.bin, engine: mlx-lm}\n  b: page.gguf\n  c: {command: no-such-program}"
    (lab.folder / "c.yaml").write_text(text)
    result = lab.command("check", "--config", "c.yaml")
    assert result.returncode == 1
    assert "c.yaml:2: models.a.source: mlx-lm doesn't run GGUF models" in result.stderr
    assert re.search("c.yaml:3: models.b: .*page.gguf is not a GGUF file", result.stderr)
    assert "c.yaml:4: models.c.command: The program no-such-program was not found" in result.stderr
