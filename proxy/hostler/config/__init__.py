"""Reads the YAML config into frozen, typed settings.

`file` parses the file into a tree of `document.Value`. `reader` walks that tree, and hands each value to the reader
that its field in `settings` names. Those readers are in `amounts`, `shell` and `types`.
"""

from .amounts import Percent
from .error import ConfigError
from .keys import ALL_RIGHTS, Rights
from .reader import config_file, inherit, load_settings, usual_config, with_sources
from .settings import ModelSettings, ServerSettings, Settings, VariantSettings
from .types import Address

__all__ = [
    "ALL_RIGHTS",
    "Address",
    "ConfigError",
    "ModelSettings",
    "Percent",
    "Rights",
    "ServerSettings",
    "Settings",
    "VariantSettings",
    "config_file",
    "inherit",
    "load_settings",
    "usual_config",
    "with_sources",
]
