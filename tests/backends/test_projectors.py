"""Pairing a GGUF model with its projector."""

import os

import pytest

from hostler_backends.models import describe
from support import files


def projector(path, width=64, stated=None, title=None, deepstack=0, **keys):
    """Writes a projector whose encoder is 32 wide, and whose output is `width` wide."""
    tensors = {"v.patch_embd.weight": ("F16", 32, 32), "mm.0.weight": ("F16", 32, width)}
    tensors |= {f"v.deepstack.{layer}.fc1.weight": ("F16", 32, 32) for layer in range(deepstack)}
    keys = {"vision__projection_dim": width if stated is None else stated, "vision__embedding_length": 32, **keys}
    return files.gguf(path, "clip", tensors, general={"general.name": title}, **keys)


def model(path, width=64, title=None, **keys):
    return files.gguf(path, embedding_length=width, general={"general.name": title}, **keys)


@pytest.mark.parametrize(
    ("projector", "neighbour", "paired"),
    [
        ("mmproj-F16.gguf", "eye-Q4_0.gguf", True),
        ("mmproj-model-f16.gguf", "other-Q4_0.gguf", False),
        ("mmproj-eye-f16.gguf", "other-Q4_0.gguf", True),
        ("eye.mmproj-Q8_0.gguf", "other-Q4_0.gguf", True),
        ("mmproj-other-f16.gguf", "eye-Q4_0.gguf", False),
    ],
)
def test_a_projector_belongs_to_the_model_beside_it_only_if_that_is_clear(tmp_path, projector, neighbour, paired):
    files.gguf(tmp_path / projector, "clip")
    files.gguf(tmp_path / neighbour)
    info = describe(files.gguf(tmp_path / "eye-Q8_0.gguf"))
    assert (info.vision, info.projector_bytes > 0) == (paired, paired)


def test_a_projector_serves_the_folders_of_a_repos_quantisations(tmp_path):
    files.gguf(tmp_path / "mmproj-F16.gguf", "clip")
    assert describe(files.gguf(tmp_path / "Q8_0/eye-Q8_0.gguf")).vision
    assert not describe(files.gguf(tmp_path / "other/eye-Q8_0.gguf")).vision


@pytest.mark.parametrize(
    ("options", "model_options", "paired"),
    [
        ({}, {}, True),
        ({"width": 96}, {}, False),
        ({"width": 96}, {"width": 32}, False),  # The model is as wide as the projector's input.
        ({"stated": 768}, {}, True),  # Older converters state a width of the image encoder's, or none.
        ({"stated": 32}, {}, True),
        ({"stated": 0}, {}, True),
        ({"stated": 0, "width": 96}, {}, False),
        ({"deepstack": 3}, {"n_deepstack_layers": 3}, True),
        ({"deepstack": 3}, {}, False),
        ({}, {"n_deepstack_layers": 3}, False),
    ],
)
def test_the_headers_must_agree(tmp_path, options, model_options, paired):
    path = projector(tmp_path / "mmproj-F16.gguf", **options)
    info = describe(model(tmp_path / "eye-Q8_0.gguf", **model_options))
    assert (info.vision, info.projector) == (paired, path if paired else None)
    assert ["another model's projector" in notice for notice in info.notices] == ([] if paired else [True])


def test_nameless_projectors_in_one_folder_find_their_models(tmp_path):
    wide = projector(tmp_path / "mmproj-BF16.gguf", 96)
    titled = projector(tmp_path / "mmproj-F16.gguf", title="Eye 4B")
    paths = [
        model(tmp_path / "wide-Q8_0.gguf", 96),
        model(tmp_path / "eye-4b-Q8_0.gguf", title="Eye-4B"),
        model(tmp_path / "text-4b-Q8_0.gguf", title="Text 4B"),
        model(tmp_path / "small-Q8_0.gguf", 32),
    ]
    infos = [describe(path) for path in paths]
    assert [(info.projector, info.notices) for info in infos] == [(wide, ()), (titled, ()), (None, ()), (None, ())]


def test_the_files_that_macos_adds_on_exfat_are_passed_over(tmp_path):
    path = projector(tmp_path / "mmproj-F16.gguf")
    weights = model(tmp_path / "Q8_0/eye-Q8_0.gguf")
    for name in ("._mmproj-F16.gguf", "._eye-Q4_0.gguf", "Q8_0/._eye-Q8_0.gguf", "Q8_0/._mmproj-F16.gguf"):
        (tmp_path / name).write_bytes(b"\x00\x05\x16\x07" + bytes(4092))
    assert (describe(weights).projector, describe(weights).notices) == (path, ())


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: os.truncate(projector(path), 1000), "cut short"),
        (lambda path: path.symlink_to("gone"), "can't be read"),
        (model, "is not a projector"),
        (lambda path: projector(path, has_llava_projector=True), "no projector type"),
    ],
)
def test_an_unusable_projector_costs_a_notice_until_there_is_another(tmp_path, write, words):
    write(tmp_path / "mmproj-BF16.gguf")
    weights = model(tmp_path / "eye-Q8_0.gguf")
    (notice,) = describe(weights).notices
    assert words in notice
    assert not describe(weights).vision

    whole = projector(tmp_path / "mmproj-F16.gguf")
    assert (describe(weights).projector, describe(weights).notices) == (whole, ())
