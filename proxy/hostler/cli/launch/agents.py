"""What each coding agent must be told to use a model of Hostler's.

Everything is given as a flag or a variable that wins over the user's own settings, which otherwise still apply.
tests/coding_agents runs the real agents on these set-ups.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote

from .setup import Blank, Setup

_MAX_OUTPUT = 32000
_PATIENCE_MS = 3_600_000  # A local model may read a long prompt for many minutes.
_BYTES_PER_TOKEN = 3  # Code takes more tokens than prose does.
_CLAUDE_MAX_COMMAND_OUTPUT = 30000  # In characters. It is Claude Code's own limit.
_CLAUDE_MARGIN = 13000  # Claude Code compacts this many tokens before its window, less the reply's room, is full.


@dataclass(frozen=True)
class Target:
    """The model that an agent is to use, and where it is."""

    url: str
    model: str
    context: int
    is_context_known: bool
    sees_images: bool
    thinks: bool

    @property
    def output(self) -> int:
        """The tokens of the context that are kept free for a reply."""
        return min(self.context // 8, _MAX_OUTPUT)

    @property
    def margin(self) -> int:
        """The tokens that are kept free for what one turn adds, so that a history still fits when it is summed up."""
        return min(self.context // 8, _CLAUDE_MARGIN)


def model_path(name: str) -> str:
    """Returns the route that describes a model."""
    return f"/v1/models/{quote(name, safe='', errors='replace')}"


def _claude(target: Target) -> Setup:
    # Its own margin would take 40% of a context of 32,768. It would compact at every other turn, and then give up.
    window = target.context + _CLAUDE_MARGIN - target.margin
    variables = {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_API_KEY": "",
        "ANTHROPIC_AUTH_TOKEN": "",
        "ANTHROPIC_DEFAULT_FABLE_MODEL": target.model,
        "ANTHROPIC_DEFAULT_OPUS_MODEL": target.model,
        "ANTHROPIC_DEFAULT_SONNET_MODEL": target.model,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": target.model,
        "CLAUDE_CODE_SUBAGENT_MODEL": target.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(window),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.output),
        "CLAUDE_CODE_FILE_READ_MAX_OUTPUT_TOKENS": str(target.margin),
        "BASH_MAX_OUTPUT_LENGTH": str(min(target.margin * _BYTES_PER_TOKEN, _CLAUDE_MAX_COMMAND_OUTPUT)),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_USE_BEDROCK": "0",
        "CLAUDE_CODE_USE_FOUNDRY": "0",
        "CLAUDE_CODE_USE_VERTEX": "0",
        "API_TIMEOUT_MS": str(_PATIENCE_MS),
    }
    settings = {
        # The variables in the user's settings win over the environment's, and only `--settings` wins over those.
        "env": variables,
        # The key can't be among them, because anyone can read a command line.
        "apiKeyHelper": "printenv HOSTLER_API_KEY",
        # Its web search is run by Anthropic's servers.
        "permissions": {"deny": ["WebSearch"]},
    }
    return Setup(
        {"HOSTLER_API_KEY": Blank.KEY},
        [["claude"], ["--model", target.model], ["--settings", json.dumps(settings, indent=2)]],
    )


def _codex(target: Target) -> Setup:
    settings = {
        "model": target.model,
        "model_context_window": target.context,
        "model_auto_compact_token_limit": target.context - target.output - target.margin,
        "model_provider": "hostler",
        "model_providers.hostler.name": "Hostler",
        "model_providers.hostler.base_url": f"{target.url}/v1",
        "model_providers.hostler.model_catalog_url": target.url + model_path(target.model),
        "model_providers.hostler.env_key": "HOSTLER_API_KEY",
        "web_search": "disabled",
    }
    # JSON's strings and numbers are also TOML's.
    flags = [["-c", f"{name}={json.dumps(value, ensure_ascii=False)}"] for name, value in settings.items()]
    return Setup({"HOSTLER_API_KEY": Blank.KEY}, [["codex"], *flags])


def _opencode(target: Target) -> Setup:
    model = {
        "tool_call": True,
        "reasoning": target.thinks,
        "modalities": {"input": ["text", "image"] if target.sees_images else ["text"], "output": ["text"]},
        # It compacts once a reply has passed the context less the output, and a tool's result comes on top of that.
        "limit": {"context": target.context - target.margin, "output": target.output},
    }
    provider = {
        "name": "Hostler",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": "{env:HOSTLER_API_KEY}"},
        "models": {target.model: model},
    }
    name = f"hostler/{target.model}"
    config = {
        "model": name,
        "small_model": name,
        "provider": {"hostler": provider},
        # One of the user's own agents may name another provider's model, and must not send it the project unasked.
        "enabled_providers": ["hostler"],
        "agent": {agent: {"model": name} for agent in ("build", "plan", "general", "explore")},
        "tool_output": {"max_bytes": target.margin * _BYTES_PER_TOKEN},
    }
    text = json.dumps(config, indent=2)
    # It fills in each {env:NAME} and {file:PATH} before it decodes the JSON, so a brace in the name is escaped.
    spelled_name = json.dumps(target.model)[1:]
    text = text.replace(spelled_name, spelled_name.replace("{", "\\u007b"))
    return Setup({"HOSTLER_API_KEY": Blank.KEY, "OPENCODE_CONFIG_CONTENT": text}, [["opencode"]])


def _aider(target: Target) -> Setup:
    name = f"openai/{target.model}"
    metadata = {
        "litellm_provider": "openai",
        "mode": "chat",
        "max_input_tokens": target.context - target.output,
        "max_output_tokens": target.output,
        "supports_vision": target.sees_images,
    }
    command: list[list[str | Blank]] = [
        ["aider"],
        ["--openai-api-base", f"{target.url}/v1"],
        ["--model", name],
        ["--weak-model", name],
        ["--editor-model", name],
        ["--model-metadata-file", Blank.FILE],
        ["--timeout", str(_PATIENCE_MS // 1000)],
    ]
    # Its library prefers OPENAI_BASE_URL to the flag, and the user's shell may have set that.
    return Setup(
        {"AIDER_OPENAI_API_KEY": Blank.KEY, "OPENAI_BASE_URL": f"{target.url}/v1"},
        command,
        json.dumps({name: metadata}, indent=2),
    )


@dataclass(frozen=True)
class Agent:
    """A coding agent."""

    name: str
    install: str  # The command that installs it.
    needs: str  # The capability that its model must have.
    least_context: int  # With less, its own prompt leaves too little room for a job.
    set_up: Callable[[Target], Setup]


AGENTS = {
    "claude": Agent("Claude Code", "npm install -g @anthropic-ai/claude-code", "tools", 32768, _claude),
    "codex": Agent("Codex", "npm install -g @openai/codex", "tools", 24576, _codex),
    "opencode": Agent("opencode", "npm install -g opencode-ai", "tools", 24576, _opencode),
    "aider": Agent("Aider", "uv tool install --python 3.12 aider-chat", "completion", 8192, _aider),
}
