"""Living under launchd or systemd."""
