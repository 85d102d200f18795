"""Suggests a name for a build, from its file's name and from the folders and the repo that it lies in."""

from dataclasses import dataclass

from ..models.names import alphanumeric, repo_prefix, short_name

# Names of files and folders that don't say which model is in them.
_GENERIC_NAMES = {"", "model", "models", "ggml-model", "unsloth", "merged", "output", "weights", "main", "final"}


def name_includes(name: str, part: str) -> bool:
    """Whether `part` is in the name, whatever their case and punctuation. An empty part is in every name."""
    return alphanumeric(part) in alphanumeric(name)


@dataclass(frozen=True)
class Location:
    """What the folders above a file say about the model in it. Each field is "" where they say nothing."""

    folder: str = ""  # the short name of the nearest folder whose name is not generic
    owner: str = ""  # that of the next such folder above it, or the repo's owner
    repo: str = ""  # the short name of the repo that it is in

    @classmethod
    def of_repo(cls, owner: str, name: str) -> "Location":
        """The top of a repo."""
        return cls(folder=short_name(name), owner=owner.lower(), repo=short_name(name))

    def enter(self, subfolder: str) -> "Location":
        """The location one folder further down."""
        name = short_name(subfolder)
        if name in _GENERIC_NAMES or name.startswith("checkpoint-"):
            return self
        repo = self.repo
        if not repo and subfolder.lower().endswith("gguf"):
            repo = name  # a copy of a repo, such as LM Studio's someone/Qwen3-8B-GGUF
        return Location(folder=name, owner=self.folder, repo=repo)


def gguf_name_and_owner(file: str, location: Location) -> tuple[str, str]:
    """The name for a GGUF file, and the owner to put in front of it if another model has that name."""
    if prefix := repo_prefix(file):
        # The file is from llama.cpp's cache, so its name says which repo it came from.
        owner, _, repo = prefix.partition("_")
        location = Location.of_repo(owner, repo)
    name = _gguf_name(short_name(file), location)
    if location.repo or location.folder == name:
        return name, location.owner
    return name, location.folder


def _gguf_name(file_name: str, location: Location) -> str:
    """Chooses between a file's short name and its location's.

    The file's is not always right, because a fine-tune's folder or repo often holds files that are still named after
    its base model. The examples below are for a file whose short name is `qwen3-8b`.
    """
    if file_name in _GENERIC_NAMES:
        return location.folder or file_name
    if location.folder.startswith(f"{file_name}-"):
        return location.folder  # the folder says more, as `qwen3-8b-law` does
    if location.repo in _GENERIC_NAMES or name_includes(file_name, location.repo):
        return file_name  # the repo adds nothing, as `qwen3` doesn't
    if name_includes(location.repo, file_name):
        return location.repo  # the repo says more, as `law-qwen3-8b` does
    return f"{location.repo}/{file_name}"  # each says something that the other doesn't: `doctor/qwen3-8b`
