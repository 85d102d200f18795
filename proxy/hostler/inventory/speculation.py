"""Decides how each variant speculates. The first of these that applies wins:

1. The user's own flags in `args`.
2. The variant's own `speculate`. If that can't be had, the variant can't be served.
3. An inherited `speculate`, if it suits the variant. It may have been meant for another format or another family.
4. The winner that `hostler bench --tune` stored, if it can still be had.
5. N-grams, where the engine has them and they cost no ability.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from hostler_backends.engines.engine import Engine
from hostler_backends.engines.speculation import Drafter, Speculation
from hostler_backends.models import describe
from hostler_backends.models.drafts import check_draft
from hostler_backends.models.info import ModelError, ModelInfo, Task
from hostler_backends.models.source import Repo, Source, parse_source

from ..speeds import stored_winners
from ..variants import AnyVariant, Variant, environment


@dataclass(frozen=True)
class SpeculationChooser:
    """Chooses for the variants of one catalog. It reads files, and may run an engine to ask for its flags."""

    download_failures: Mapping[Repo, str] = field(default_factory=dict)
    winners: Mapping[str, str] = field(default_factory=stored_winners)  # By the variant's key.

    def apply(self, variant: AnyVariant) -> AnyVariant:
        """Returns the variant with its speculation, or as one that can't be served for want of it."""
        wanted = variant.settings.speculate
        if variant.settings.source and isinstance(wanted, Repo) and not _is_whole(wanted):
            variant = replace(variant, missing_draft=wanted)
        if not (isinstance(variant, Variant) and isinstance(variant.adapter, Engine)):
            return variant
        if own := _from_args(variant.adapter, environment(variant.settings)):
            return replace(variant.with_speculation(own), missing_draft=None)
        if wanted is None:
            return self._automatic(variant)
        try:
            return self.speculating(variant, wanted)
        except ModelError as error:
            if "speculate" not in variant.settings.inherited:
                return variant.unservable(f"Its `speculate` can't be used. {error}")
            if variant.settings.place and variant.adapter.info.task is Task.CHAT and not self._is_awaited(variant):
                variant = replace(variant, speculation_notice=f"The `speculate` that it inherits is not used. {error}")
            return self._automatic(variant)

    def speculating(self, variant: Variant, wanted: Drafter | Source) -> Variant:
        """Returns an engine's variant with this drafter or draft model, or raises a ModelError that says why not."""
        engine = variant.adapter
        assert isinstance(engine, Engine)
        env = environment(variant.settings)
        if wanted is Drafter.OFF:
            return variant.with_speculation(Speculation())
        if engine.info.task is not Task.CHAT:
            raise ModelError("Only a model that writes text can speculate. Remove the key.")
        if isinstance(wanted, Drafter):
            return variant.with_speculation(engine.speculation_by(wanted, None, env))
        draft = self._describe_draft(wanted)
        check_draft(engine.info, draft)
        measurement = engine.last_measurement(draft.path, env)
        if measurement and measurement.refusal:
            raise ModelError(f"The draft {draft.path}: {engine.explain_refusal(measurement.refusal)}")
        speculation = engine.speculation_by(Drafter.MODEL, draft, env)
        return variant.with_speculation(replace(speculation, draft_measurement=measurement))

    def winner(self, variant: Variant) -> Drafter | Source | None:
        """Returns what `hostler bench --tune` found best for a variant, if it has been tuned."""
        stored = self.winners.get(variant.key)
        if stored is None:
            return None
        if stored in (Drafter.OFF, Drafter.NGRAM, Drafter.MTP):
            return Drafter(stored)
        return parse_source(stored, Path("/"))

    def _automatic(self, variant: Variant) -> Variant:
        for wanted in filter(None, [self.winner(variant), Drafter.NGRAM]):
            with suppress(ModelError):
                speculating = self.speculating(variant, wanted)
                if speculating.adapter.abilities == variant.adapter.abilities:
                    return replace(speculating, speculates_by_default=wanted is not Drafter.OFF)
        return variant

    def _is_awaited(self, variant: Variant) -> bool:
        return variant.missing_draft is not None and variant.missing_draft not in self.download_failures

    def _describe_draft(self, source: Source) -> ModelInfo:
        if isinstance(source, Repo):
            if source in self.download_failures:
                raise ModelError(self.download_failures[source])
            path = source.downloaded()
            if path is None:
                raise ModelError(f"The draft {source} has not been downloaded yet.")
        else:
            path = source
        draft = _without_projector(describe(path))
        if draft.task is not Task.CHAT:
            raise ModelError(f"The draft {source} doesn't write text. Use a small chat model of the same family.")
        return draft


def _is_whole(repo: Repo) -> bool:
    """Says whether a repo has been downloaded to its end."""
    path = repo.downloaded()
    with suppress(ModelError):
        return path is not None and bool(describe(path))
    return False


def _from_args(engine: Engine, env: Mapping[str, str]) -> Speculation | None:
    """Describes what the user's own flags choose, so that its memory is counted. They are not checked."""
    chosen = engine.drafter_in_args()
    if chosen is None:
        return None
    drafter, path = chosen
    speculation = Speculation(drafter, by_args=True)
    with suppress(ModelError):
        if path and (draft := _without_projector(describe(path))).format is engine.format:
            return replace(speculation, draft=draft, draft_measurement=engine.last_measurement(draft.path, env))
    return speculation


def _without_projector(draft: ModelInfo) -> ModelInfo:
    """A draft model is given no images, so a projector that lies beside it is not loaded."""
    return replace(draft, vision=False, projector=None, projector_bytes=0)
