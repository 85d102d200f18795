"""The released config keys, their defaults, and what each spelling of a value means."""

from math import inf
from pathlib import Path

import pytest

from hostler.config import load_settings

KIB = 2**10
MIB = 2**20
GIB = 2**30

# Each key has a value as it is written, what that means, and the default.
TOP_LEVEL_KEYS = {
    "version": ("1", 1, 1),
    "memory": ("2GiB", 2 * GIB, None),
    "swap_after": ("3s", 3, 10),
    "discover": ("[/models]", (Path("/models"),), ()),
    "api_keys": ("[a, b]", ("a", "b"), ()),
    "open_to_network": ("true", True, False),
    "allowed_hosts": ("[box]", ("box",), ()),
    "allowed_origins": ("['https://chat.example']", ("https://chat.example",), ()),
    "saved_caches": ("1GiB", GIB, 10 * GIB),
    "max_queue": ("3", 3, 256),
    "drain_timeout": ("3s", 3, 30),
    "client_timeout": ("3s", 3, 30),
    "heartbeat_after": ("3s", 3, 60),
}
VARIANT_KEYS = {
    "engine": ("llama-server", "llama-server", None),
    "context": ("512", 512, None),
    "replicas": ("3", 3, 1),
    "parallel": ("3", 3, None),
    "kv_bits": ("8", 8, None),
    "preload": ("true", True, False),
    "pinned": ("true", True, False),
    "idle_unload": ("3s", 3, 900),
    "start_timeout": ("3s", 3, 300),
    "probe_interval": ("3s", 3, 5),
    "probe_timeout": ("3s", 3, 10),
    "stall_timeout": ("3s", 3, 120),
    "resume": ("any_variant", "any_variant", "same_variant"),
    "continues": ("true", True, False),
    "memory": ("2GiB", 2 * GIB, None),
    "format": ("mlx", "mlx", None),
    "args": ("[-t, 4]", ("-t", "4"), ()),
    "env": ("{A: b}", {"A": "b"}, {}),
}

SECONDS_IN_UNITS = {
    0.001: "ms msec msecs millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
    604800: "w week weeks",
}
BYTES_IN_UNITS = {
    1: "B byte bytes",
    10**3: "kB kilobyte kilobytes",
    10**6: "MB megabyte megabytes",
    10**9: "GB gigabyte gigabytes",
    10**12: "TB terabyte terabytes",
    2**10: "K Ki KiB kibibyte kibibytes",
    2**20: "M Mi MiB mebibyte mebibytes",
    2**30: "G Gi GiB gibibyte gibibytes",
    2**40: "T Ti TiB tebibyte tebibytes",
}

# Each key has a list of meanings, and each meaning has the spellings that give it.
TOP_LEVEL_SPELLINGS = {
    "swap_after": [
        (0, ["0", "0s"]),
        (0.5, ["0.5", ".5s", "500ms"]),
        (5400, ["5400", "5,400 s", "5_400", "1.5h", "1h30m", "1h 30m", "1 hour and 30 minutes", "1 Hour, 30 Min"]),
        (inf, ["never", "Never", "forever", "infinite", "inf", ".inf"]),
    ],
    "saved_caches": [
        (0, ["0", "off", "false", "no", "0GiB"]),
        (1536 * MIB, ["1.5GiB", "1.5 gib", "1,536 MiB", "1_536M"]),
    ],
    "memory": [(None, ["auto", "Auto", "", "null", "~"])],
    "open_to_network": [
        (True, ["true", "True", "yes", "on", "ON", "1", "'true'"]),
        (False, ["false", "no", "No", "off", "0"]),
    ],
    "discover": [
        ((), ["true", "yes", "[]"]),
        (None, ["false", "off", "none"]),
        ((Path("/a b"),), ["/a b", "['/a b']"]),
    ],
    "api_keys": [
        (("0123",), ["0123", "[0123]", "\n  - 0123"]),
        (("a,b",), ["'a,b'"]),
        ((), ["[]"]),
    ],
    "allowed_hosts": [
        (("a", "b:1"), ["[a, 'b:1']", "a, b:1", "a b:1", "[http://a/v1, 'b:1']"]),
        (("*.ts.net",), ["'*.ts.net'", ".ts.net"]),
    ],
    "allowed_origins": [
        (("https://a",), ["https://a", "https://a/app", "https://a:443"]),
        (("http://a", "https://a"), ["a"]),
        (("*",), ["'*'"]),
    ],
}
VARIANT_SPELLINGS = {
    "context": [
        (32 * KIB, ["32768", "32,768", "32_768", "32k", "32 K", "32768.0", "'32768'"]),
        (None, ["auto"]),
    ],
    "parallel": [(None, ["auto"])],
    "kv_bits": [(4, ["4"]), (16, ["16"])],
    "engine": [("mlx-lm", ["mlx-lm", "MLX-LM"]), ("llama-cpp-python", ["llama-cpp-python"])],
    "format": [("gguf", ["gguf", "GGUF"]), ("other", ["other"])],
    "resume": [("same_variant", ["same_variant"]), ("never", ["never"])],
    "args": [
        (("--threads", "8"), ["--threads 8", "[--threads, 8]", "[--threads 8]", "--threads \\\n    8"]),
        (("--alias", "a b"), ["--alias 'a b'", '--alias "a b"', "[--alias, a b]"]),
        (("on", "1.10", "010"), ["[on, 1.10, 010]"]),
        (("${HOME}",), ["['$${HOME}']"]),
    ],
    "env": [({"A": "1", "B": "c d"}, ["{A: 1, B: c d}", "[A=1, B=c d]", "A=1 B='c d'", "export A=1 B='c d'"])],
}


@pytest.fixture
def read(tmp_path):
    """A function that loads the settings from a config's text."""

    def read(text, encoding="utf-8"):
        file = tmp_path / "config.yaml"
        file.write_bytes(text.encode(encoding))
        return load_settings(file)

    return read


def only_variant(settings):
    (variant,) = settings.models["m"].variants
    return variant


@pytest.mark.parametrize("key", TOP_LEVEL_KEYS)
def test_a_top_level_key_and_its_default(read, key):
    written, meaning, default = TOP_LEVEL_KEYS[key]
    assert getattr(read(f"{key}: {written}"), key) == meaning
    assert getattr(read(""), key) == default


@pytest.mark.parametrize("key", VARIANT_KEYS)
def test_a_variant_key_in_each_place_and_its_default(read, key):
    written, meaning, default = VARIANT_KEYS[key]
    setting = f"{key}: {written}"
    on_the_variant = "models: {m: {variants: [{source: a.gguf, SETTING}]}}"
    on_the_model = "models: {m: {SETTING, variants: [a.gguf]}}"
    under_defaults = "defaults: {SETTING}\nmodels: {m: a.gguf}"
    for config in (on_the_variant, on_the_model, under_defaults):
        assert getattr(only_variant(read(config.replace("SETTING", setting))), key) == meaning, config
    assert getattr(only_variant(read("models: {m: a.gguf}")), key) == default


@pytest.mark.parametrize("key", TOP_LEVEL_SPELLINGS)
def test_the_spellings_of_a_top_level_key(read, key):
    for meaning, spellings in TOP_LEVEL_SPELLINGS[key]:
        for spelling in spellings:
            assert getattr(read(f"{key}: {spelling}"), key) == meaning, spelling


@pytest.mark.parametrize("key", VARIANT_SPELLINGS)
def test_the_spellings_of_a_variant_key(read, key):
    for meaning, spellings in VARIANT_SPELLINGS[key]:
        for spelling in spellings:
            assert getattr(read(f"defaults:\n  {key}: {spelling}").defaults, key) == meaning, spelling


@pytest.mark.parametrize(("key", "units"), [("swap_after", SECONDS_IN_UNITS), ("saved_caches", BYTES_IN_UNITS)])
def test_every_unit(read, key, units):
    for size, names in units.items():
        for name in names.split():
            assert getattr(read(f"{key}: 2{name}"), key) == 2 * size, name
            assert getattr(read(f"{key}: 2 {name.upper()}"), key) == 2 * size, name


def test_the_budget_as_a_percentage(read):
    assert read("memory: 75%").memory.value == 75


@pytest.mark.parametrize(
    ("written", "host", "port"),
    [
        ("", "localhost", 7420),
        ("8000", "localhost", 8000),
        (":8000", "localhost", 8000),
        ("0.0.0.0:8000", "0.0.0.0", 8000),
        ("'[::1]:8000'", "::1", 8000),
        ("http://box:8000/", "box", 8000),
    ],
)
def test_the_spellings_of_listen(read, written, host, port):
    address = read(f"listen: {written}").listen
    assert (address.host, address.port) == (host, port)


@pytest.mark.parametrize("form", ["[a, b]", "a, b"])
def test_a_models_own_keys(read, form):
    prefer = form.replace("a", "mlx").replace("b", "fastest")
    model = read(f"models:\n  m:\n    source: a.gguf\n    aliases: {form}\n    prefer: {prefer}").models["m"]
    assert model.aliases == ("a", "b")
    assert model.prefer == ("mlx", "fastest")


@pytest.mark.parametrize(
    "model", ["a.gguf", "[a.gguf]", "{source: a.gguf}", "[{source: a.gguf}]", "{variants: [a.gguf]}"]
)
def test_the_forms_of_a_model(read, tmp_path, model):
    assert only_variant(read(f"models:\n  m: {model}")).source == tmp_path / "a.gguf"


def test_the_forms_of_a_source(read):
    assert only_variant(read("models: {m: /models/a.gguf}")).source == Path("/models/a.gguf")
    assert only_variant(read("models: {m: ~/a.gguf}")).source == Path.home() / "a.gguf"
    assert str(only_variant(read("models: {m: 'org/name:Q4_K_M'}")).source) == "org/name:Q4_K_M"


@pytest.mark.parametrize("command", ["run --port ${PORT}", "[run, --port, '${PORT}']"])
def test_a_command_variant(read, command):
    variant = only_variant(read(f"models:\n  m:\n    command: {command}\n    model: inner"))
    assert variant.command == ("run", "--port", "${PORT}")
    assert variant.model == "inner"


def test_servers_and_their_variants(read):
    settings = read(
        "servers:\n"
        "  short: http://a:1/\n"
        "  long: {url: 'https://b/v1', api_key: k, format: mlx, refresh: 3s}\n"
        "models: {m: {server: long, model: inner}}"
    )
    short = settings.servers["short"]
    assert (short.url, short.api_key, short.format, short.refresh) == ("http://a:1", None, None, 5)
    long = settings.servers["long"]
    assert (long.url, long.api_key, long.format, long.refresh) == ("https://b/v1", "k", "mlx", 3)
    variant = only_variant(settings)
    assert (variant.server, variant.model) == ("long", "inner")


def test_variables_and_anchors(read, monkeypatch):
    monkeypatch.setenv("REPLICAS", "3")
    settings = read("x-base: &base {replicas: '${REPLICAS}'}\nmodels: {m: {<<: *base, source: a.gguf}}")
    assert only_variant(settings).replicas == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("indent", ["  ", "\t"])
def test_the_ways_to_save_the_file(read, encoding, newline, indent):
    assert list(read(f"models:{newline}{indent}café: a.gguf{newline}", encoding).models) == ["café"]
