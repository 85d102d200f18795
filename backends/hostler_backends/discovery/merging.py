"""Merges the groups that hold one model under the different names that its publishers give it.

`zai-org_GLM-4.7-Flash` and `GLM-4.7-Flash` are one model, and so are Ollama's `llama3.2:3b` and
`Llama-3.2-3B-Instruct`. Merging comes after naming, and keeps the names that it replaces as aliases. So a name that
has worked goes on working when another publisher's build is downloaded.
"""

import os
import re
from collections import defaultdict
from collections.abc import Container
from itertools import product

from ..models.info import Task
from ..models.names import short_name
from .grouping import Group
from .naming import name_includes
from .ollama import OFFICIAL_OWNER
from .walk import Build

# Some publishers put the owner of the original repo in front of its name. It is dropped only for the makers of base
# models, because two people's fine-tunes often differ in nothing else.
_MAKER = re.compile(
    r"^(?:allenai|arcee-ai|baidu|bytedance-seed|cohereforai|coherelabs|huggingfacetb|inclusionai|lgai-exaone|liquidai"
    r"|minimaxai|moonshotai|nousresearch|openbmb|stepfun-ai|tencent|thudm|tiiuae|xiaomimimo|zai-org)_"
)
_BRAND = re.compile(r"^(?:meta-(?=llama)|nvidia-(?=nemotron))")  # The makers themselves use it only at times.
_ACTIVE_PARAMETERS = re.compile(r"(?<=\db)-a\d+(?:\.\d+)?b\b")  # The end of 35B-A3B.

# The words about a build that `short_name` leaves at the end of a name.
_BUILD_SUFFIX = re.compile(
    r"[-_.](?:"
    r"awq|gptq|int[48]|w[48]a(?:8|16)|fp8-dynamic|f8_e4m3|optiq|mixed(?:-\d)?|qx\d+x?(?:-hi)?"  # its quantisation
    r"|dwq-(?:\d{4,8}|v\d)"  # a later run of DWQ
    r"|mtp"  # It has the layer for multi-token prediction.
    r"|hf"  # It is in the format of transformers.
    r")$"
)
_WORD = re.compile(r"\d+(?:\.\d+)*|[^\W\d_]+")  # A number with its points, or a run of letters.
_INSTRUCT = "instruct"
_SYNONYMS = {"it": _INSTRUCT}

_Words = tuple[str, ...]


def merge_spellings(groups: dict[str, Group], taken: Container[str]) -> dict[str, Group]:
    """The groups by their names, with those of one model merged. A group whose name is taken is left alone.

    `groups` is in the order in which the names were given, so an older group is the first to be joined.
    """
    clusters: list[dict[str, Group]] = []
    clusters_by_stem: defaultdict[_Words, list[dict[str, Group]]] = defaultdict(list)
    for name, group in groups.items():
        candidates = [] if name in taken else clusters_by_stem[_stem(group)]
        cluster = next((each for each in candidates if _may_join(group, each)), None)
        if cluster is None:
            cluster = {}
            clusters.append(cluster)
            candidates.append(cluster)
        cluster[name] = group
    return dict(_merged(cluster) for cluster in clusters)


def _merged(cluster: dict[str, Group]) -> tuple[str, Group]:
    """One group for all the builds of a cluster, and the plainest of its names."""

    def plainness(name: str) -> tuple[bool, bool, int]:
        builds = cluster[name].found
        was_second_choice = name != builds[0].name
        is_ollamas = all(build.manifest for build in builds)
        return was_second_choice, is_ollamas, len(name)

    name = min(cluster, key=plainness)
    builds = [build for group in cluster.values() for build in group.found]
    return name, Group(builds, other_names=tuple(other for other in cluster if other != name))


def _may_join(group: Group, cluster: dict[str, Group]) -> bool:
    members = [build for other in cluster.values() for build in other.found]
    return all(_same_model(build, member) for build, member in product(group.found, members))


def _same_model(build: Build, other: Build) -> bool:
    """Whether two builds with like names are the same model. As in naming, doubt splits."""
    first = build.info
    second = other.info
    are_rivals = first.format == second.format and first.quantization == second.quantization
    both_run = not (build.problem or other.problem)
    if are_rivals and both_run and os.path.realpath(first.path) != os.path.realpath(second.path):
        return False  # No selector could tell them apart.
    if first.task != second.task or _hidden_finetune(build) != _hidden_finetune(other):
        return False

    # A config may leave a dimension out, and then it is 0.
    if first.shape.width and second.shape.width and first.shape.width != second.shape.width:
        return False
    if first.shape.layers and second.shape.layers and abs(len(first.shape.layers) - len(second.shape.layers)) > 1:
        return False
    if _is_bare_tag(build) != _is_bare_tag(other):
        tag, named = (build, other) if _is_bare_tag(build) else (other, build)
        return _is_tag_of(tag, named)
    return _identity(build) == _identity(other)


def _is_tag_of(tag: Build, other: Build) -> bool:
    """Whether a model of Ollama's that is known only by its tag is the other model.

    Ollama's plain tags are the models that chat, though they don't say so. So `gemma4:e4b` is `gemma-4-E4B-it`, and not
    the base model `gemma-4-E4B`, which has no chat template.
    """
    words = _identity(tag)
    if _identity(other) == (*words, _INSTRUCT):
        return True
    is_base_model = other.info.task is Task.CHAT and not other.info.template
    return _identity(other) == words and (other.name == tag.name or not is_base_model)


def _is_bare_tag(build: Build) -> bool:
    """Whether a build is one of Ollama's own models, and its header adds nothing to its tag."""
    is_official = build.manifest is not None and build.owner == OFFICIAL_OWNER
    return is_official and not _title(build) and not build.unnamed_finetune


def _stem(group: Group) -> _Words:
    """What all the groups that might merge with this one have in common."""
    return tuple(word for word in _identity(group.found[0]) if word != _INSTRUCT)


def _identity(build: Build) -> _Words:
    """The words that say which model a build is of."""
    if build.manifest is None:
        return _words(build.name)
    # Ollama's tags leave much out, and the name in the header is fuller.
    return _title(build) or _words(build.name) + _words(build.unnamed_finetune)


def _title(build: Build) -> _Words:
    """The words of the name in a build's header. It is believed only if it has all the words of the build's name."""
    title = _words(short_name(build.info.title))
    return title if set(_words(build.name)) <= set(title) else ()


def _hidden_finetune(build: Build) -> set[str]:
    """The words of a fine-tune that a build's header shows and its name doesn't."""
    if name_includes(build.name, build.info.finetune):
        return set()
    return set(_words(short_name(build.info.finetune))) - set(_identity(build))


def _words(name: str) -> _Words:
    """A short name's words, without those that differ between publishers."""
    name = _MAKER.sub("", name)
    name = _BRAND.sub("", name)
    name = _ACTIVE_PARAMETERS.sub("", name)
    while suffix := _BUILD_SUFFIX.search(name):
        name = short_name(name[: suffix.start()].replace("/", "-"))
    return tuple(_SYNONYMS.get(word, word) for word in _WORD.findall(name))
