"""Which speculation a variant gets, and what that costs it. No engine runs: llama-server here only prints its help."""

import json

import pytest

from hostler.budget import Budget
from hostler.cli.tune import winner
from hostler.config import ConfigError, load_settings
from hostler.inventory.assembly import Assembly
from hostler.speeds import add_results, add_tunings, results_file, stored_speeds
from hostler.variants import speculation_of
from hostler_backends.engines import ENGINES
from hostler_backends.machine import Gpu, Machine
from support import files

GIB = 2**30
FLAGS = ["--ctx-size", "--parallel", "--kv-unified", "--cache-list", "--model-draft", "--spec-draft-n-max"]
SPECULATION_FLAGS = ["--spec-default", "--spec-ngram-mod-n-max", "--spec-type ngram-mod,draft-mtp,draft-simple"]
TOKENS = [f"t{number}" for number in range(64)]


def gguf(path, tokens=TOKENS, tensors=None, **keys):
    return files.gguf(path, tensors=tensors, general={"tokenizer.ggml.tokens": tokens}, **keys)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a llama-server on PATH that has these flags and this version."""

    def install(flags=(*FLAGS, *SPECULATION_FLAGS), version="1.0.0 (build 12000, commit a)"):
        program = tmp_path / "bin/llama-server"
        program.parent.mkdir(exist_ok=True)
        program.write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in (f"version: {version}", *flags)))
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(program.parent))

    return install


@pytest.fixture
def variant(tmp_path, monkeypatch, install):
    """Makes the variant of a model with these settings."""
    install()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for engine in ENGINES.values():
        monkeypatch.setattr(engine, "installed", lambda env: True)
    gguf(tmp_path / "model.gguf")
    gguf(tmp_path / "draft.gguf", tensors={"token_embd.weight": ("Q8_0", 2**15, 2**15)})
    files.mlx(tmp_path / "mlx")

    def variant(source="model.gguf", defaults=None, budget=8 * GIB, **settings):
        config = {"discover": False, "defaults": defaults, "models": {"m": {"source": f"./{source}", **settings}}}
        (tmp_path / "c.yaml").write_text(json.dumps(config))
        assembly = Assembly(load_settings(tmp_path / "c.yaml"), Budget.of(budget, Machine(0, 0, "", Gpu.METAL)))
        return assembly.catalog().variants[0]

    return variant


def drafter(variant):
    return speculation_of(variant).drafter


def test_with_no_settings_only_llama_server_speculates(variant):
    assert drafter(variant()) == "ngram"
    assert drafter(variant(engine="llama-cpp-python")) == drafter(variant("mlx")) == "off"


@pytest.mark.parametrize("written", ["off", "OFF", False, "no", "none"])
def test_it_can_be_turned_off_however_yaml_was_written(variant, written):
    assert drafter(variant(speculate=written)) == "off"


def test_a_mistyped_kind_gets_a_suggestion(variant):
    with pytest.raises(ConfigError, match="ngram"):
        variant(speculate="n-gram")


def test_a_build_without_ngrams_is_served_unless_they_were_asked_for(variant, install):
    install(flags=FLAGS)
    assert drafter(variant()) == "off"
    assert "too old to speculate" in variant(speculate="ngram").problem


def test_auto_gives_up_no_logprobs_for_speed(variant, install):
    install(version="9222 (3c585b3)")
    assert drafter(variant()) == "off"
    assert drafter(variant(speculate="ngram")) == "ngram"


def test_an_inherited_kind_that_does_not_suit_a_variant_costs_a_notice(variant):
    served = variant(defaults={"speculate": "mtp"})
    assert drafter(served) == "ngram"
    assert "no layers for multi-token prediction" in served.notices[0]
    assert "no layers for multi-token prediction" in variant(speculate="mtp").problem


@pytest.mark.parametrize("chosen_by", [{"speculate": "./draft.gguf"}, {"args": ["-md", "./draft.gguf"]}])
def test_a_draft_models_weights_are_in_the_budget(variant, chosen_by):
    assert variant(**chosen_by).footprint.of(1) - variant(speculate="off").footprint.of(1) > GIB


def test_the_users_own_flags_are_not_added_to(variant):
    command = variant(args=["--spec-type", "none"]).adapter.command("socket")
    assert [word for word in command if word.startswith("--spec")] == ["--spec-type"]


@pytest.mark.parametrize(
    ("tokens", "reason"), [([*TOKENS[:9], "other", *TOKENS[10:]], "token 9 is 'other'"), (TOKENS * 4, "256 tokens")]
)
def test_a_draft_with_another_vocabulary_is_refused(variant, tmp_path, tokens, reason):
    gguf(tmp_path / "other.gguf", tokens, tensors={"token_embd.weight": ("Q8_0", 64, len(tokens))})
    assert reason in variant(speculate="./other.gguf").problem


def test_a_recurrent_draft_is_refused_unless_the_model_is_recurrent_too(variant, tmp_path):
    state = {"ssm__conv_kernel": 4, "ssm__inner_size": 128, "ssm__state_size": 16, "ssm__group_count": 1}
    tensors = {"token_embd.weight": ("Q8_0", 64, 64), "blk.0.ssm_out.weight": ("Q8_0", 64, 64)}
    gguf(tmp_path / "hybrid.gguf", tensors=tensors, architecture="qwen35", **state)
    assert "has recurrent layers" in variant(speculate="./hybrid.gguf").problem
    assert variant("hybrid.gguf", speculate="./hybrid.gguf").adapter.speculation.draft


def test_a_draft_in_the_other_format_is_refused(variant):
    assert "Use its GGUF build" in variant(speculate="./mlx").problem


@pytest.mark.parametrize("slots", [1, 4, 8, 64])
def test_all_slots_drafts_fit_in_one_batch(variant, slots):
    command = variant(parallel=slots).adapter.command("socket")
    longest = int(command[command.index("--spec-ngram-mod-n-max") + 1])
    assert 0 < slots * (longest + 1) <= 512


def test_auto_gives_way_where_the_model_would_not_fit_with_it(variant):
    plain = variant(speculate="off", context=4096).footprint.of(1)
    assert drafter(variant(context=4096, budget=plain)) == "off"
    assert variant(context=4096, budget=plain, speculate="ngram").too_large


def test_auto_uses_the_stored_winner_while_it_can_be_had(variant, tmp_path):
    key = variant().key
    add_tunings({key: {"speculate": "off"}})
    assert drafter(variant()) == "off"
    assert drafter(variant(speculate="ngram")) == "ngram"
    add_tunings({key: {"speculate": str(tmp_path / "draft.gguf")}})
    assert drafter(variant()) == "draft"
    (tmp_path / "draft.gguf").unlink()
    assert drafter(variant()) == "ngram"
    results_file().write_text("{")
    assert drafter(variant()) == "ngram"


def test_speeds_and_winners_share_their_file(variant):
    add_tunings({variant().key: {"speculate": "off"}})
    add_results({"key": {"levels": [{"concurrency": 1, "decode_tokens_per_second": 50}]}})
    add_tunings({"key": {"speculate": "mtp"}})
    assert drafter(variant()) == "off"
    assert stored_speeds()["key"].decode == 1 / 50


@pytest.mark.parametrize(
    ("ngram", "mtp", "best"), [((20, 10), (12, 12), "ngram"), ((30, 3), (12, 12), "mtp"), ((10.4, 10), (9, 9), "off")]
)
def test_the_winner_is_the_kind_with_the_greatest_mean_gain_unless_that_is_slight(ngram, mtp, best):
    rates = {"off": (10, 10), "ngram": ngram, "mtp": mtp}
    trials = [{"speculate": kind, "tokens_per_second": dict(enumerate(each))} for kind, each in rates.items()]
    assert winner([*trials, {"speculate": "/draft", "problem": "It did not start."}]) == best
