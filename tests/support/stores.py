"""The stores of Hugging Face and Ollama, laid out in a home folder."""

import hashlib
import json

from hostler_backends.discovery import discover
from support import files

FOUR_BIT = {"tensors": files.quantized("a", 64, 64), "quantization": {"bits": 4, "group_size": 64}}
Q4 = {"general.file_type": 15}


def found(*folders):
    """The quantisations of each model that a search finds."""
    return {name: sorted(info.quantization for info in group.builds) for name, group in discover(folders)[0].items()}


def snapshot(home, repo, revision="abc"):
    folder = home / ".cache/huggingface/hub" / f"models--{repo.replace('/', '--')}"
    for part in ("refs", "blobs", f"snapshots/{revision}"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    (folder / "refs/main").write_text(revision)
    return folder / "snapshots" / revision


def ollama_manifest(store, **layers):
    """Writes a model's blobs, and returns its manifest.

    Each layer's value is the options of its GGUF blob, or None for a blob that is missing.
    """
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    entries = []
    for kind, options in layers.items():
        digest = f"{kind}{len(list(store.rglob('*')))}".encode().hex()
        entries.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        if options is not None:
            files.gguf(store / f"blobs/sha256-{digest}", **options)
    return {"layers": entries}


def ollama_blob(store, manifest):
    """Keeps a manifest among the blobs, as the new store does, and returns its hash."""
    data = json.dumps(manifest).encode()
    digest = hashlib.sha256(data).hexdigest()
    (store / f"blobs/sha256-{digest}").write_bytes(data)
    return digest


def ollama_tag(store, name, manifest):
    """Files a manifest under a name in the old store."""
    path = store / "manifests/registry.ollama.ai/library" / name.replace(":", "/")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest))


def ollama_new_tag(store, name, manifest):
    """Files a manifest under a name in the new store, where a tag is a link to a blob."""
    path = store / "manifests-v2/ollama.com/library" / name.replace(":", "/")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(f"../../../../blobs/sha256-{ollama_blob(store, manifest)}")


def ollama(home, name, **layers):
    """Puts a model in the old store, in its usual place."""
    store = home / ".ollama/models"
    ollama_tag(store, name, ollama_manifest(store, **layers))
