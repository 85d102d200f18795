"""`hostler caches`: shows the size of the saved caches, or deletes them."""

from argparse import Namespace

from hostler_backends.models.memory import size_words

from ..caches import Store
from ..logs import printable
from . import CommandError


def run(arguments: Namespace) -> None:
    store = Store()
    files = store.files()
    total_bytes = sum(stat.st_size for _, stat in files)
    summary = f"{len(files)} saved conversation(s), {size_words(total_bytes)}, in {store.folder}"
    if not arguments.clear:
        print(printable(f"{summary}."))
        return
    store.remove([file.stem for file, _ in files])
    if any(file.exists() for file, _ in files):
        raise CommandError(f"Some files in {store.folder} can't be deleted. Check their owner.")
    print(printable(f"Deleted {summary}."))
