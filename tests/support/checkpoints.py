"""Downloads public checkpoints from the hub."""

from pathlib import Path

from huggingface_hub import hf_hub_download, list_repo_files


def fetch(repo, with_weights=True):
    """Returns the folder of a repo's main branch.

    `snapshot_download` would ask for the branch by its commit, which a mirror of the hub may not know.
    """
    for name in list_repo_files(repo):
        if name.endswith((".json", ".txt")) or (with_weights and name == "model.safetensors"):
            hf_hub_download(repo, name)
    return Path(hf_hub_download(repo, "config.json")).parent
