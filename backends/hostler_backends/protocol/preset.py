"""The settings that a model lays under and over each of its requests, in OpenAI's chat terms."""

from dataclasses import dataclass, field

import msgspec

from .fields import CHAT, InvalidField, read_field
from .request import Json

_VARIABLES = "chat_template_kwargs"
_THINKING = (_VARIABLES, "enable_thinking")
# Each of these groups spells one setting, so a value for any of its names replaces them all.
_SYNONYMS = (
    {("max_tokens",), ("max_completion_tokens",), ("n_predict",)},
    {("repeat_penalty",), ("repetition_penalty",)},
    {("reasoning_effort",), ("reasoning",), _THINKING, (_VARIABLES, "reasoning_effort")},
)
# These make up the conversation or the reply's shape, which only the client knows.
_OF_CLIENT = {"model", "messages", "prompt", "input", "stream", "stream_options", "n", "tools", "loaded_tools"}


@dataclass(frozen=True)
class Preset:
    request: Json = field(default_factory=dict)  # The client's values win over these.
    force: Json = field(default_factory=dict)  # These win over the client's.
    system: str | None = None  # For a chat that has no system message. An empty one drops its base's.

    def __bool__(self) -> bool:
        return bool(self.request or self.force or self.system)

    def over(self, base: "Preset") -> "Preset":
        """Returns it with whatever of its base's it doesn't set itself."""
        system = base.system if self.system is None else self.system
        return Preset(overlay(base.request, self.request), overlay(base.force, self.force), system)


def check_setting(name: str, value: object) -> None:
    """Raises InvalidField unless a model may set this field to this value. Unknown fields go to the worker."""
    if name in _OF_CLIENT or name == "tool_choice":
        raise InvalidField(f"`{name}` is the client's to send. Remove it.")
    if name in ("max_tokens", "max_completion_tokens", "n_predict") and value == 0:
        raise InvalidField(f"`{name}` must be at least 1. Leave it out for no limit.")
    if name in CHAT:
        read_field(CHAT, name, msgspec.json.encode(value))


def overlay(lower: Json, upper: Json) -> Json:
    """Returns the fields of both, with those of `upper` winning. A template's variables count one by one."""
    winners = _by_path(upper)
    replaced = {path for group in _SYNONYMS if group & winners.keys() for path in group}
    kept = {path: value for path, value in _by_path(lower).items() if path not in replaced}
    fields: Json = {}
    for path, value in (kept | winners).items():
        if len(path) == 1:
            fields[path[0]] = value
        else:
            fields.setdefault(_VARIABLES, {})[path[1]] = value
    return fields


def _by_path(fields: Json) -> dict[tuple[str, ...], object]:
    paths: dict[tuple[str, ...], object] = {(name,): value for name, value in fields.items() if name != _VARIABLES}
    return paths | {(_VARIABLES, name): value for name, value in fields.get(_VARIABLES, {}).items()}
