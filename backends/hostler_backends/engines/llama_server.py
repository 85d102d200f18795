"""The adapter for llama.cpp's own server, as an engine that Hostler starts."""

import asyncio
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from ..machine import Gpu
from ..models.drafts import prediction_layers
from ..models.info import ModelError, ModelInfo, Task
from ..models.measurement import NO_ANSWER, Measurement
from ..models.memory import MIB, Footprint, kv_cache_bytes
from ..protocol.abilities import CONTINUING, Ability
from ..protocol.request import Json, Request
from .adapter import SPEECH_PROBE, TRANSCRIPTION_PROBE, Cause
from .cache_layout import CacheLayout, Rewind
from .dry_run import lines_of_dry_run
from .llama_cpp import BATCH, POOL_STEP, LlamaCppEngine
from .llama_cpp_report import DRY_RUN_CONTEXT, is_past_report, read_report
from .llama_server_adapter import LlamaServerAdapter
from .llama_server_build import Build, examine_build, old_build_notice, program_stamp
from .llama_server_limits import ServerFacts
from .llama_server_speculation import DRAFT_FILE_FLAGS, Drafting, check_build, drafters_in
from .speculation import Drafter, Speculation, flag_values

_OWN_VARIABLES = ("LLAMA_ARG_", "LLAMA_API_KEY")  # The starts of the environment variables that configure it.
_AUDIO_PROBES = {Task.TRANSCRIBE: TRANSCRIPTION_PROBE, Task.SPEAK: SPEECH_PROBE}
_RUNTIME = 90 * MIB
_NGRAM_TABLE = 16 * MIB
_RPC_WITHOUT_DEVICES = (
    "If an `--rpc` node is away, llama-server loads its share on this machine instead, beyond the budget. To have the "
    "start fail, name the devices after `--rpc`, as in `--device RPC0,RPC1`."
)


@dataclass(frozen=True, kw_only=True)
class LlamaServer(LlamaCppEngine, LlamaServerAdapter):
    """A llama-server for one GGUF file. A request is spelled for llama-server, and then gets an engine's defaults."""

    name = "llama-server"
    tasks = frozenset(Task)
    chat_abilities = frozenset(
        {
            Ability.IMAGES,
            Ability.TOOLS,
            Ability.JSON,
            Ability.CHOICES,
            Ability.LOGPROBS,
            Ability.LLAMA_SAMPLING,
            Ability.XTC,
        }
    )
    template_variable = "LLAMA_ARG_CHAT_TEMPLATE"
    shows_slots = True
    rewind_by_checkpoints = Rewind.TO_LAST_USER_MESSAGE

    build: Build = Build()  # noqa: RUF009 - frozen

    @classmethod
    def installed(cls, env: Mapping[str, str]) -> bool:
        return shutil.which("llama-server", path=env.get("PATH")) is not None

    @classmethod
    def install_line(cls) -> str:
        if sys.platform == "darwin" or shutil.which("brew"):
            return "brew install llama.cpp"
        conda = next(filter(shutil.which, ("micromamba", "mamba")), "conda")
        return f"{conda} install -c conda-forge llama.cpp"

    @classmethod
    def identity(cls, env: Mapping[str, str]) -> str:
        return program_stamp(env)

    @classmethod
    def examine(cls, env: Mapping[str, str], gpu: Gpu | None) -> tuple[str, str | None]:
        return examine_build(env, gpu, cls.install_line())

    @classmethod
    async def dry_run(cls, path: Path, env: Mapping[str, str]) -> Measurement:
        # With `--fit` it makes a context with no memory behind it before it loads anything, and is killed after that.
        build = await asyncio.to_thread(Build.on_path, env)
        if not (build.help and build.takes("--fit")):
            return NO_ANSWER
        with TemporaryDirectory(prefix="hostler-") as folder:
            address = f"{folder}/worker.sock"
            words: list[object] = ["llama-server", "--model", path, "--host", address, "--fit", "on", "--verbose"]
            words += ["--ctx-size", DRY_RUN_CONTEXT, "--batch-size", BATCH, "--parallel", 1, "--log-colors", "off"]
            command = [str(word) for word in words]
            lines = await lines_of_dry_run(command, _without_own_settings(env, address), is_past_report, Path(folder))
        return read_report(lines)

    def as_installed(self, env: Mapping[str, str]) -> tuple[Self, str | None]:
        build = Build.on_path(env)
        losses = build.losses(self._flags(address=""))
        notice = old_build_notice(losses, env) if losses else None
        return replace(self, build=build), notice

    @property
    def concurrency(self) -> int:
        # Without one shared KV pool it would divide the context between its slots.
        return self.parallel if self.build.takes("--kv-unified") else 1

    @property
    def notices(self) -> tuple[str, ...]:
        if flag_values(self.args, "--rpc") and not flag_values(self.args, "--device", "-dev"):
            return (*super().notices, _RPC_WITHOUT_DEVICES)
        return super().notices

    def cache_layout(self, concurrency: int) -> CacheLayout:
        is_old = self.build.has_old_slot_files
        loses_state = is_old and bool(self.info.projector or self.speculation.has_own_cache)
        can_save = self.build.takes("--slot-save-path") and not loses_state
        layout = super().cache_layout(concurrency)
        return replace(layout, can_save=can_save, saves_checkpoints=not is_old, fails_when_full=True)

    @cached_property
    def abilities(self) -> frozenset[Ability]:
        if self.info.task is Task.TRANSCRIBE:
            return frozenset({Ability.TRANSCRIBE})
        if self.info.task is Task.SPEAK:
            return frozenset({Ability.SPEAK})
        abilities = super().abilities
        if self.info.hears:
            abilities |= {Ability.TRANSCRIBE}
        if self.info.speaks:
            abilities |= {Ability.SPEAK}
        if "--no-prefill-assistant" in self.args:
            abilities -= CONTINUING
        if not self.info.template and not any(word.startswith("--chat-template") for word in self.args):
            # Its fallback template would drop the tools.
            abilities -= {Ability.TOOLS}
        if self.speculation.loses_logprobs:
            abilities -= {Ability.LOGPROBS}
        return abilities

    @property
    def probes(self) -> Sequence[Request]:
        probe = _AUDIO_PROBES.get(self.info.task)
        return (probe,) if probe else super().probes

    def speculation_by(self, drafter: Drafter, draft: ModelInfo | None, env: Mapping[str, str]) -> Speculation:
        build = Build.last_seen(env)
        check_build(drafter, build)
        drafting = self._drafting
        if drafting.room < 1:
            raise ModelError(
                f"{drafting.slots} slots leave no room for drafts in a batch of {drafting.batch}. Lower `parallel`."
            )
        if draft and draft.shape.is_recurrent and not self.info.shape.is_recurrent:
            # llama-server would start, and then abort when it had to cut the draft's cache back.
            raise ModelError(
                f"{draft.path} has recurrent layers, so llama-server can't draft with it for a model without them. "
                "Use `ngram` or another draft."
            )
        speculation = Speculation(drafter, draft, loses_logprobs=build.has_old_slot_files)
        if drafter is not Drafter.MTP:
            return speculation
        layers = prediction_layers(self.info)
        if not layers:
            raise ModelError(f"{self.info.path} has no layers for multi-token prediction. Use `ngram` or a draft.")
        return replace(speculation, prediction_layers=layers)

    def drafter_in_args(self) -> tuple[Drafter, Path | None] | None:
        drafters = drafters_in(self.args)
        if not drafters:
            return None
        files = flag_values(self.args, *DRAFT_FILE_FLAGS)
        return drafters[0], Path(files[-1]) if files else None

    @property
    def _drafting(self) -> Drafting:
        return Drafting(self.speculation, self.args, self.concurrency)

    @property
    def footprint(self) -> Footprint:
        caches = self.kv_bytes(self.parallel) + self.checkpoint_bytes(self.pool_tokens, self.parallel)
        own = self._footprint(_RUNTIME, caches + self._speculation_bytes)
        draft = self.draft_engine
        if draft is None:
            return own
        # Each of the model's checkpoints holds the draft's windows and states too, and so does one for each new draft.
        snapshots = (self.checkpoints + 1) * draft._snapshot_bytes
        beside = draft._footprint(0, draft.kv_bytes(self.parallel) + snapshots)
        if draft.maps_weights and not self.maps_weights:
            # One flag says how both are loaded.
            return Footprint(own.each + beside.of(1), own.shared)
        return Footprint(own.each + beside.each, own.shared + beside.shared)

    @property
    def _speculation_bytes(self) -> int:
        """The memory that speculation takes, apart from a draft model."""
        drafter = self.speculation.drafter
        if drafter is Drafter.OFF:
            return 0
        drafting = self._drafting
        size = self._logits_bytes(drafting.checked_tokens)
        if drafting.uses_ngrams:
            size += _NGRAM_TABLE
        if self.shape.is_recurrent:
            # A recurrent state can't be rewound past a wrong guess, so each slot keeps a copy from before the draft.
            size += self._snapshot_bytes
        if drafter is Drafter.MTP:
            # It keeps the recurrent states after each token of a draft.
            size += drafting.model_tokens * kv_cache_bytes(self.shape, 0, requests=self.parallel)
            # The prediction layers have a context of their own.
            layers = self.info.shape.layers[-self.speculation.prediction_layers :]
            shape = replace(self.info.shape, layers=layers)
            size += kv_cache_bytes(shape, self.pool_tokens, self.kv_bits, requests=self.parallel, batch=BATCH)
            size += self._compute_bytes
        return size

    @property
    def _snapshot_bytes(self) -> int:
        """The size of one checkpoint for each slot."""
        return self.checkpoint_bytes(self.pool_tokens, self.parallel) // self.checkpoints

    def kv_bytes(self, requests: int) -> int:
        return kv_cache_bytes(self.shape, self.context, self.kv_bits, requests=requests, batch=BATCH, step=POOL_STEP)

    def command(self, address: str) -> list[str]:
        words = ["llama-server"]
        for flag, value in self._flags(address).items():
            if self.build.takes(flag):
                words += [flag] if value is None else [flag, str(value)]
        return [*words, *self.args]

    def _flags(self, address: str) -> dict[str, object]:
        """Lists the flags that Hostler wants, each with its value, or with None if it takes none."""
        flags: dict[str, object] = {
            "--model": self.info.path,
            "--host": address,
            "--ctx-size": self.context,
            "--no-webui": None,
            "--jinja": None,
            "--no-context-shift": None,
            "--kv-unified": None,
            "--parallel": self.concurrency,
            # Its cache of conversations beyond the slots would need twice the KV cache again, whatever its limit.
            "--cache-ram": 0,
            # A user's turn makes three checkpoints, at its message and near its end, which push out all others. A
            # tool's result makes two. With this spacing, those replace the last two and leave the first, so that a
            # checkpoint stays just before the last user message however long a tool loop runs.
            "--ctx-checkpoints": self.checkpoints,
            "--checkpoint-min-step": self.context,
            "--slot-save-path": Path(address).parent,
        }
        if not self.maps_weights:
            # Older builds have another flag for this.
            flags |= {"--load-mode": "none"} if self.build.takes("--load-mode") else {"--no-mmap": None}
        if not self.build.tunes_itself:
            flags["--flash-attn"] = None
            flags["--gpu-layers"] = 999
        if self.reads_in_one_batch:
            flags["--embeddings" if self.info.task is Task.EMBED else "--reranking"] = None
            if self.info.task is Task.EMBED and self.info.lacks_pooling:
                flags["--pooling"] = "last"  # Only a decoder's last token has seen the whole input.
            # An input can't span batches.
            flags["--batch-size"] = self.context
            flags["--ubatch-size"] = self.context
        elif self.gpu is not Gpu.DISCRETE:
            # It reports, decodes and cancels only between batches, and larger ones help only across several GPUs.
            flags["--batch-size"] = BATCH
        if self.info.projector:
            flags["--mmproj"] = self.info.projector
        if self.kv_bits in (4, 8):
            flags["--cache-type-k"] = f"q{self.kv_bits}_0"
            flags["--cache-type-v"] = f"q{self.kv_bits}_0"
        return flags | self._drafting.flags(self.kv_bits)

    def cause(self, error: Mapping[str, Any]) -> Cause | None:
        # When the pool has no room for a batch it tries half of one, and gives up if that leaves a draft out.
        if "is not inside the current sub-batch" in str(error.get("message")):
            return Cause.POOL_FULL
        return super().cause(error)

    def environment(self, inherited: Mapping[str, str], address: str) -> dict[str, str]:
        return super().environment(_without_own_settings(inherited, address), address)

    @cached_property
    def _facts(self) -> ServerFacts:
        return ServerFacts(self.context, self.info.shape.vocabulary, is_old_build=not self.build.takes("--fit"))

    def _to_body(self, request: Request) -> Json:
        body = super()._to_body(request)
        if request.token_limit == 1 and self.build.has_old_slot_files and self.info.shape.is_recurrent:
            # b9222 aborts if a recurrent model's slot holds exactly the prompt, as it does after a reply of one token.
            body["cache_prompt"] = False
        must_call = request.tool_choice == "required"
        if must_call and self.template_with_tools and request.messages[-1]["role"] != "assistant":
            # It lets any text come before a required call, and a model that was not trained on tools never gets to
            # the call. So the reply is begun for it.
            body["messages"] = [*request.messages, {"role": "assistant", "content": "<tool_call>\n"}]
        return body


def _without_own_settings(env: Mapping[str, str], address: str) -> dict[str, str]:
    """Hides the settings of a llama-server run by hand. They would make ours ask for a key, or load another model."""
    kept = {name: value for name, value in env.items() if not name.startswith(_OWN_VARIABLES)}
    # It reads llama.cpp/config.ini in this folder. The socket's folder has none.
    kept["XDG_CONFIG_HOME"] = str(Path(address).parent)
    return kept
