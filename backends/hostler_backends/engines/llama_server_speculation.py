"""llama-server's flags for speculation, and the limits within which it is safe."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..models.info import ModelError
from .llama_cpp import BATCH
from .llama_server_build import Build
from .speculation import Drafter, Speculation, flag_number, flag_values

# The lengths of a draft, in tokens. These are the current build's defaults.
_LONGEST_NGRAM_DRAFT = 64
_SHORTEST_NGRAM_DRAFT = 48
_MODEL_DRAFT = 3

DRAFT_FILE_FLAGS = ("--spec-draft-model", "--model-draft", "-md")
_DRAFT_REPO_FLAGS = ("--spec-draft-hf", "--hf-repo-draft", "-hfd", "-hfrd")
_TYPES = {Drafter.NGRAM: "ngram-mod", Drafter.MTP: "draft-mtp", Drafter.MODEL: "draft-simple"}


def drafters_in(args: Sequence[str]) -> list[Drafter]:
    """Lists what a user's own flags have it draft with, the costliest first. Flags that only tune choose nothing."""
    types = " ".join(flag_values(args, "--spec-type"))
    chosen = {
        Drafter.MODEL: bool(flag_values(args, *DRAFT_FILE_FLAGS, *_DRAFT_REPO_FLAGS)),
        Drafter.MTP: "mtp" in types,
        Drafter.NGRAM: "ngram" in types or bool(flag_values(args, "--spec-default")),
        Drafter.OFF: bool(types),
    }
    return [drafter for drafter, is_chosen in chosen.items() if is_chosen]


def check_build(drafter: Drafter, build: Build) -> None:
    """Raises a ModelError if the build lacks this drafter."""
    has_flags = build.takes("--spec-default") and (not build.help or _TYPES[drafter] in build.help)
    if not has_flags:
        raise ModelError(f"This llama-server is too old to speculate with `{drafter}`. Install a current one.")


@dataclass(frozen=True)
class Drafting:
    """The drafts of one llama-server, whose `args` may change its slots, its batch and the drafts' length."""

    speculation: Speculation
    args: Sequence[str]
    parallel: int

    @property
    def slots(self) -> int:
        return flag_number(self.args, "--parallel", "-np", default=self.parallel)

    @property
    def batch(self) -> int:
        return flag_number(self.args, "--batch-size", "-b", default=BATCH)

    @property
    def room(self) -> int:
        """The longest draft that every slot can have at once. The engine aborts if they overfill a batch."""
        return self.batch // self.slots - 1

    @property
    def uses_ngrams(self) -> bool:
        return Drafter.NGRAM in (self.speculation.drafter, *drafters_in(self.args))

    @property
    def model_tokens(self) -> int:
        """The length of a draft that a draft model or the prediction layers make, or 0 if there are none."""
        if not self.speculation.has_own_cache:
            return 0
        return flag_number(self.args, "--spec-draft-n-max", default=min(_MODEL_DRAFT, self.room))

    @property
    def ngram_tokens(self) -> int:
        if not self.uses_ngrams:
            return 0
        return flag_number(self.args, "--spec-ngram-mod-n-max", default=min(_LONGEST_NGRAM_DRAFT, self.room))

    @property
    def checked_tokens(self) -> int:
        """The most tokens of drafts that one step checks, each of which needs its own logits."""
        return self.slots * max(self.model_tokens, self.ngram_tokens)

    def flags(self, kv_bits: int | None) -> dict[str, object]:
        """Lists the flags that Hostler wants, each with its value, or with None if it takes none."""
        speculation = self.speculation
        if speculation.by_args or speculation.drafter is Drafter.OFF:
            return {}
        flags: dict[str, object] = {}
        if speculation.drafter is Drafter.NGRAM:
            flags["--spec-default"] = None
            flags["--spec-ngram-mod-n-max"] = self.ngram_tokens
            flags["--spec-ngram-mod-n-min"] = min(_SHORTEST_NGRAM_DRAFT, self.ngram_tokens)
            return flags
        flags["--spec-type"] = _TYPES[speculation.drafter]
        flags["--spec-draft-n-max"] = self.model_tokens
        if speculation.draft:
            flags["--model-draft"] = speculation.draft.path
        if kv_bits in (4, 8):
            flags["--cache-type-k-draft"] = f"q{kv_bits}_0"
            flags["--cache-type-v-draft"] = f"q{kv_bits}_0"
        return flags
