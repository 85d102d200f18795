"""YAML to frozen, typed settings."""

from .document import ConfigError
from .reader import config_file, inherit, load_settings, with_sources
from .settings import ModelSettings, ServerSettings, Settings, VariantSettings
from .types import Address, Percent

__all__ = [
    "Address",
    "ConfigError",
    "ModelSettings",
    "Percent",
    "ServerSettings",
    "Settings",
    "VariantSettings",
    "config_file",
    "inherit",
    "load_settings",
    "with_sources",
]
