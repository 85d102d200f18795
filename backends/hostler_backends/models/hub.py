"""Downloads one model from the Hugging Face hub.

The proxy runs this as a program (`REPO[:QUANT] [FORMAT=WHY-NOT ...]`), so that it can stop a download and never
holds huggingface-hub in memory. Progress goes to standard error, and the reason for a failure to standard output.
"""

import sys
from collections.abc import Mapping
from fnmatch import fnmatch

from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from huggingface_hub.hf_api import RepoFile

from .info import Format, ModelError
from .names import is_projector
from .source import Repo

_FOLDER_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "model*.safetensors")


def download(repo: Repo, unusable: Mapping[str, str]) -> None:
    """`unusable` says why a format can't run here, which is better learnt before a download than after."""
    try:
        tree = HfApi().list_repo_tree(repo.id, recursive=True)
        sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
        kind, files = _choose(repo, sizes)
        if kind in unusable:
            raise ModelError(unusable[kind])
        for file in files:
            hf_hub_download(repo.id, file)
    except ModelError:
        raise
    except GatedRepoError:
        raise ModelError(f"{repo.id} is gated. Accept its terms on huggingface.co, then set HF_TOKEN.") from None
    except RepositoryNotFoundError:
        raise ModelError(
            f"{repo.id} is neither a path here nor a repo on the hub. Check its spelling; a private one needs HF_TOKEN."
        ) from None
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise ModelError(f"{repo} could not be downloaded: {' '.join(str(error).split())}") from None


def _choose(repo: Repo, sizes: Mapping[str, int]) -> tuple[Format, list[str]]:
    """The weights come last, so that an interrupted download never looks like a whole model."""
    if weights := repo.choose_gguf(sizes):
        projectors = sorted(
            (file for file in sizes if is_projector(file) and file.endswith(".gguf")), key=sizes.__getitem__
        )
        return Format.GGUF, [*projectors[:1], *weights]
    files = [file for file in sizes if "/" not in file and any(fnmatch(file, glob) for glob in _FOLDER_FILES)]
    if not any(file.endswith(".safetensors") for file in files):
        raise ModelError(f"{repo.id} has neither GGUF files nor safetensors weights. Choose another build of it.")
    return Format.MLX, sorted(files, key=lambda file: file.endswith(".safetensors"))


if __name__ == "__main__":
    try:
        download(Repo(*sys.argv[1].split(":")), dict(argument.split("=", 1) for argument in sys.argv[2:]))
    except ModelError as failure:
        print(failure)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
