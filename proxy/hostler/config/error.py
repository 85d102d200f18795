"""The error that a bad config raises."""


class ConfigError(Exception):
    """A mistake in the config. Its message names the file, the line, the key and the likely fix."""
