"""`hostler launch` wins over the settings of someone who uses an agent with another provider, and changes none."""

import json

import pytest

from support.agents import Desk

pytestmark = pytest.mark.slow

ELSEWHERE = "http://127.0.0.1:9"  # Nothing listens there, in the test's own network.
OTHER_KEY = "another-made-up-key"
NAME = """org/It's-"odd"-$HOME-{env:HOME}#1"""

CLAUDE_VARIABLES = {
    "ANTHROPIC_BASE_URL": ELSEWHERE,
    "ANTHROPIC_API_KEY": OTHER_KEY,
    "ANTHROPIC_AUTH_TOKEN": OTHER_KEY,
    "ANTHROPIC_MODEL": "other",
    "CLAUDE_CODE_USE_BEDROCK": "1",
}
OPENCODE_SETTINGS = {
    "$schema": "https://opencode.ai/config.json",
    "model": "other/other",
    "enabled_providers": ["other"],
    "agent": {"build": {"model": "other/other"}},
    "provider": {
        "other": {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": ELSEWHERE}, "models": {"other": {}}}
    },
}
CODEX_SETTINGS = f"""
model = "other"
model_provider = "other"
model_reasoning_effort = "high"
[model_providers.other]
name = "Other"
base_url = "{ELSEWHERE}"
"""

# For each agent: the variable that names its settings' folder, their file there, and its text.
SETTINGS = {
    "claude": ("CLAUDE_CONFIG_DIR", "settings.json", json.dumps({"model": "other", "env": CLAUDE_VARIABLES})),
    "codex": ("CODEX_HOME", "config.toml", CODEX_SETTINGS),
    "opencode": ("XDG_CONFIG_HOME", "opencode/opencode.json", json.dumps(OPENCODE_SETTINGS)),
    "aider": (None, ".aider.conf.yml", f"model: other\nopenai-api-base: {ELSEWHERE}\nopenai-api-key: {OTHER_KEY}\n"),
}


@pytest.mark.parametrize("agent", SETTINGS)
def test_the_users_provider_is_overridden_and_an_odd_alias_stays_text(lab, agent):
    desk = Desk(lab)
    variable, name, text = SETTINGS[agent]
    folder = lab.folder / "settings" if variable else desk.project
    file = folder / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    if variable:
        desk.environment[variable] = str(folder)
    desk.environment |= {
        **CLAUDE_VARIABLES,
        "OPENAI_API_KEY": OTHER_KEY,
        "OPENAI_BASE_URL": ELSEWHERE,
        "HTTP_PROXY": ELSEWHERE,
    }
    desk.serve({"job": [{"says": "All done."}]}, aliases=[NAME])

    printed = desk.ask(agent, "[job 0]", model=NAME)
    assert "All done." in printed
    assert "fallback metadata" not in printed
    assert file.read_text() == text


def test_an_override_that_is_passed_on_to_codex_leaves_ours_in_force(lab):
    desk = Desk(lab)
    desk.serve({"job": [{"says": "All done."}]})
    assert "All done." in desk.ask("codex", "[job 0]", "-c", "analytics.enabled=false")
