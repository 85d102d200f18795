"""Installs Hostler as a launchd or systemd service, and does what those expect of it while it runs."""
