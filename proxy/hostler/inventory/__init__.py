"""Keeps the catalog true to the config, the disk and the attached servers."""

from .inventory import Inventory

__all__ = ["Inventory"]
