"""Finds the config file, and builds the settings from its values."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from hostler_backends.models.source import parse_source, source_name

from . import types
from .document import Value, suggest
from .file import read_document
from .keys import rights_by_key
from .settings import FORMAT_VERSION, ModelSettings, ServerSettings, Settings, Tuning, VariantSettings

_VARIANT_KINDS = ("source", "command", "server")
_MEANINGLESS_KEYS = {
    "source": ("model", "ready"),
    "command": ("engine", "speculate"),
    "server": ("engine", "speculate", "ready"),
}
_PRESET_KEYS = ("base", "aliases", "request", "force", "system")
_SECTIONS = ("defaults", "models", "servers")
_WHERE_KEYS_BELONG = {
    Settings: "at the top level",
    Tuning: "under `defaults`, a model or a variant",
    VariantSettings: "on a variant",
    ModelSettings: "on a model",
    ServerSettings: "on an entry of `servers`",
}


def load_settings(given: Path | None, only: Collection[str] | None = None) -> Settings:
    """Reads the given file, else $HOSTLER_CONFIG, else the usual one if it exists.

    With `only`, just those top-level keys are read, so that a mistake in another one does no harm.
    """
    file = config_file(given)
    is_named = given or os.environ.get("HOSTLER_CONFIG")
    if not is_named and not os.path.lexists(file):
        return Settings()
    entries = read_document(file).entries()
    if only is None:
        only = [name for name in entries if not name.startswith("x-")]
    return _settings(file, {name: value for name, value in entries.items() if name in only})


def config_file(given: Path | None) -> Path:
    """Returns the path of the config, which need not exist."""
    if named := given or os.environ.get("HOSTLER_CONFIG"):
        return Path(os.path.expanduser(named))  # noqa: PTH111
    return usual_config(Path(os.path.expanduser("~")))  # noqa: PTH111


def usual_config(home: Path) -> Path:
    """Returns the path of a user's config.yaml, or of their config.yml if only that exists."""
    usual = home / ".config/hostler/config.yaml"
    for file in (usual, usual.with_suffix(".yml")):
        if os.path.lexists(file):
            return file
    return usual


def with_sources(settings: Settings, sources: list[str]) -> Settings:
    """Adds the sources of a command line. Builds of one model share its name, and each answers to what was typed."""
    models = dict(settings.models)
    for text in sources:
        source = parse_source(text, Path.cwd())
        name = source_name(source)
        model = replace(models.get(name, ModelSettings()), base=None)
        variant = inherit(settings.defaults, source=source, preload=True)
        models[name] = replace(model, aliases=(*model.aliases, text), variants=(variant, *model.variants))
    return replace(settings, models=models)


def inherit(defaults: Tuning, **own: Any) -> VariantSettings:
    """Returns the settings of a variant that the config doesn't list: the defaults, with `own` over them."""
    return VariantSettings(**vars(defaults) | own, inherited=frozenset(vars(defaults)))


@cache
def keys_of(kind: type) -> dict[str, types.Reader[Any]]:
    """Returns the config keys of a settings class, each with the reader that its field is annotated with."""
    return {field.name: field.type.__metadata__[0] for field in fields(kind) if hasattr(field.type, "__metadata__")}


def _settings(file: Path, entries: Mapping[str, Value]) -> Settings:
    # The version comes first, because a newer config may have keys that are unknown here.
    if "version" in entries and keys_of(Settings)["version"](entries["version"]) > FORMAT_VERSION:
        entries["version"].fail(f"this Hostler reads version {FORMAT_VERSION}. Upgrade Hostler.")
    top_level = _read_keys(entries, Settings, also=_SECTIONS)
    sections = {name: entries[name].entries() if name in entries else {} for name in _SECTIONS}
    defaults = _read_keys(sections["defaults"], Tuning)
    _refuse_keys_as_names(sections["models"], Tuning)
    _refuse_keys_as_names(sections["servers"], ServerSettings)
    servers = {name: _server(value) for name, value in sections["servers"].items()}
    model_reader = _ModelReader(sections["models"], servers)
    return Settings(
        **top_level,
        rights=rights_by_key(entries["api_keys"]) if "api_keys" in entries else {},
        defaults=Tuning(**defaults),
        models={name: model_reader.model(name, value, defaults) for name, value in sections["models"].items()},
        servers=servers,
        stated_defaults=frozenset(defaults),
        file=file,
        listen_place=entries["listen"].place if "listen" in entries else "listen",
    )


def _read_keys(entries: Mapping[str, Value], *kinds: type, also: tuple[str, ...] = ()) -> dict[str, Any]:
    """Reads the keys of these settings classes, and refuses any other. The caller reads those in `also` itself."""
    readers: dict[str, types.Reader[Any]] = {}
    for kind in kinds:
        readers |= keys_of(kind)
    known = [*readers, *also]
    for name, value in entries.items():
        if name not in known:
            value.fail(_unknown_key(name, known))
    if "api_keys" in entries and entries["api_keys"].is_null:
        entries["api_keys"].fail("is empty, which would let everyone in. List a key, or write [].")
    return {name: readers[name](value) for name, value in entries.items() if name in readers and not value.is_null}


def _unknown_key(name: str, known: list[str]) -> str:
    """Words the error for a key that is misplaced or misspelt."""
    for kind, where in _WHERE_KEYS_BELONG.items():
        if name in keys_of(kind):
            problem = f"this key belongs {where}."
            if f"{name}s" in known:  # `api_key` at the top level was probably meant as `api_keys`.
                problem += f" {suggest(name, known)}"
            return problem
    return f"unknown key. {suggest(name, known)}"


def _refuse_keys_as_names(entries: Mapping[str, Value], kind: type) -> None:
    """Fails for a setting that is indented one level too little, and so would pass for a model or a server."""
    for name, value in entries.items():
        is_bare_word = value.is_plain and not re.search(r"[./~$]", value.literal())
        if is_bare_word and name in keys_of(kind):
            value.fail(f"this key belongs {_WHERE_KEYS_BELONG[kind]}. Indent it under a name.")


def _server(value: Value) -> ServerSettings:
    """Reads an entry of `servers`: a URL or a mapping."""
    if not value.is_mapping:
        return ServerSettings(url=types.url(value))
    values = _read_keys(value.entries(), ServerSettings)
    if "url" not in values:
        value.fail("needs a `url`.")
    return ServerSettings(**values)


class _ModelReader:
    """Reads the entries of `models`. It checks that no alias has two meanings, and that each server is defined."""

    def __init__(self, model_names: Collection[str], server_names: Collection[str]) -> None:
        self._model_by_name = {name: name for name in model_names}  # Aliases are added as they are read.
        self._server_names = server_names

    def model(self, name: str, value: Value, defaults: dict[str, Any]) -> ModelSettings:
        """Reads one entry: a source, a list of variants or a mapping."""
        if not name.strip():
            value.fail("a model needs a name.")
        if not value.is_mapping:
            return ModelSettings(variants=self._variants(value, defaults))
        entries = value.entries()
        values = _read_keys(entries, ModelSettings, VariantSettings, also=("variants",))
        for_model = {key: values[key] for key in values if key in keys_of(ModelSettings)}
        for_variants = {key: values[key] for key in values if key not in for_model}
        for alias in for_model.get("aliases", ()):
            owner = self._model_by_name.setdefault(alias, name)
            if owner != name:
                entries["aliases"].fail(f"{alias!r} already means the model {owner}. Remove one of them.")
        if "base" in for_model:
            self._check_preset(name, entries)
            return ModelSettings(**for_model, base_place=entries["base"].place)
        if "variants" not in entries:  # The model is its own one variant.
            return ModelSettings(**for_model, variants=(self._variant(value, entries, for_variants, defaults),))
        for key in for_variants:
            if key not in keys_of(Tuning):
                entries[key].fail("a model with `variants` takes this key on each variant. Move it there.")
        return ModelSettings(**for_model, variants=self._variants(entries["variants"], defaults | for_variants))

    def _check_preset(self, name: str, entries: Mapping[str, Value]) -> None:
        base = entries["base"].text()
        if base.casefold() == name.casefold():
            entries["base"].fail("names this model itself. Give the preset a name of its own.")
        for key, value in entries.items():
            if key not in _PRESET_KEYS:
                value.fail(f"has no meaning beside `base`, because a preset runs on the workers of {base}. Move it.")

    def _variants(self, value: Value, inherited: dict[str, Any]) -> tuple[VariantSettings, ...]:
        """Reads a list of variants, each a source or a mapping."""
        items = value.items()
        if not items:
            value.fail("has no variant. Give it a GGUF file, an MLX folder or a repo.")
        variants = []
        for item in items:
            entries = item.entries() if item.is_mapping else {"source": item}
            own = _read_keys(entries, VariantSettings)
            variants.append(self._variant(item, entries, own, inherited))
        return tuple(variants)

    def _variant(
        self, value: Value, entries: Mapping[str, Value], own: dict[str, Any], inherited: dict[str, Any]
    ) -> VariantSettings:
        """Checks that a variant's own settings fit together, and lays them over the inherited ones."""
        kinds = [kind for kind in _VARIANT_KINDS if kind in own]
        if len(kinds) != 1:
            problem = f"has both `{kinds[0]}` and `{kinds[1]}`" if kinds else "doesn't say what to run"
            is_like_preset = not kinds and entries.keys() & {"request", "force", "system"}
            hint = " For settings on another model, name that as the `base`." if is_like_preset else ""
            value.fail(f"{problem}. A variant takes exactly one of `source`, `command` and `server`.{hint}")
        kind = kinds[0]
        if kind == "server" and own["server"] not in self._server_names:
            fix = suggest(own["server"], self._server_names) if self._server_names else "Add it there, with its `url`."
            pairing = "A paired machine's models need no entry."
            entries["server"].fail(f"{own['server']!r} is not under `servers`. {fix} {pairing}")
        for meaningless_key in _MEANINGLESS_KEYS[kind]:
            if meaningless_key in own:
                entries[meaningless_key].fail(f"has no meaning beside `{kind}`. Remove it.")
        inherited_keys = frozenset(inherited.keys() - own.keys())
        stated = inherited | own
        return VariantSettings(**stated, place=entries[kind].place, inherited=inherited_keys, stated=frozenset(stated))
