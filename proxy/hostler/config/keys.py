"""The entries of `api_keys`, and what each may do."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from . import types
from .document import Value, suggest

_FIELDS = ("name", "key", "priority", "models", "admin")
_LONGEST_NAME = 64
_PRIORITY = types.one_of(("interactive", "background"))


@dataclass(frozen=True)
class Rights:
    """What the holder of a key may do. The defaults are those of a plain key, and of a Hostler that needs none."""

    name: str = ""
    is_background: bool = False
    models: tuple[str, ...] | None = None  # Patterns for the names that it may use. None allows all.
    is_admin: bool = True

    def allows(self, *names: str) -> bool:
        """Says whether it may use the model that has these names."""
        if self.models is None:
            return True
        # Only * and ? are wildcards, so a bracket is escaped.
        patterns = [pattern.casefold().replace("[", "[[]") for pattern in self.models]
        return any(fnmatchcase(name.casefold(), pattern) for name in names for pattern in patterns)


ALL_RIGHTS = Rights()


def secrets(value: Value) -> tuple[str, ...]:
    """Reads the keys themselves."""
    return tuple(rights_by_key(value))


def rights_by_key(value: Value) -> dict[str, Rights]:
    """Reads one entry or a list of them. Each is a plain key, or a mapping that names one."""
    if value.is_plain:
        if value.literal().lower() in ("true", "yes", "on", "false", "no", "off", "none"):
            value.fail("would be the key itself. List a key, or write [] for none.")
        if "," in value.literal():
            value.fail("looks like several keys. Put [ ] around them, or quotes around one that has a comma.")
    found: dict[str, Rights] = {}
    for item in value.items():
        key, rights = _named_key(item) if item.is_mapping else (types.key(item), ALL_RIGHTS)
        if found.setdefault(key, rights) != rights:
            item.fail("has the same key as an earlier entry. Give each its own.")
    if any(rights.name in found for rights in found.values()):
        value.fail("has a key that is also a name, and names are logged. Use a key that is harder to guess.")
    return found


def _named_key(value: Value) -> tuple[str, Rights]:
    entries = value.entries()
    for field, entry in entries.items():
        if field not in _FIELDS:
            entry.fail(f"unknown key. {suggest(field, _FIELDS)}")
    if "models" in entries and entries["models"].is_null:
        entries["models"].fail("is empty, which would allow every model. List some, or leave it out.")
    entries = {field: entry for field, entry in entries.items() if not entry.is_null}
    if "name" not in entries or "key" not in entries:
        value.fail('needs a `name` and a `key`. Write it like {name: indexer, key: "${INDEXER_KEY}"}.')
    name = entries["name"].text()
    # A paired machine is recorded as machine:NAME, which no key may pass for.
    if len(name) > _LONGEST_NAME or ":" in name or not name.isprintable():
        entries["name"].fail(
            f"takes one line of up to {_LONGEST_NAME} characters, without a colon. Use a plainer name."
        )
    rights = Rights(
        name=name,
        is_background="priority" in entries and _PRIORITY(entries["priority"]) == "background",
        models=types.names(entries["models"]) if "models" in entries else None,
        is_admin="admin" in entries and types.flag(entries["admin"]),
    )
    return types.key(entries["key"]), rights
