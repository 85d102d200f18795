"""The budget, and the contexts that are chosen to fit it."""

import re

import pytest

from hostler.budget import Budget
from hostler.config import Percent, load_settings
from hostler.errors import HostlerError
from hostler.inventory.assembly import Assembly
from hostler.variants import Variant
from hostler_backends.engines import ENGINES
from hostler_backends.engines.mlx_lm import MlxLm
from hostler_backends.machine import Gpu, Machine, apple_machine, other_machine
from hostler_backends.models import describe
from support import files

GIB = 2**30
SHAPE = {"block_count": 32, "embedding_length": 4096, "attention__head_count": 32, "attention__head_count_kv": 8}


@pytest.mark.parametrize(("ram", "sysctl", "budget"), [(24, "0\n", 16), (64, "", 48), (64, "57344\n", 56)])
def test_auto_follows_metals_working_set(ram, sysctl, budget):
    assert apple_machine(ram * GIB, sysctl).auto_bytes == budget * GIB


def test_metals_own_answer_wins_over_the_rule():
    assert apple_machine(32 * GIB, "0\n", "26800603136\n").auto_bytes == 26_800_603_136


V2 = {"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/b/memory.max": "max\n", "sys/fs/cgroup/a/memory.max": 8 * GIB}
V1 = {"proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/1\n", "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB}
VRAM = "sys/class/drm/card0/device/mem_info_vram_total"


@pytest.mark.parametrize(
    ("system", "nvidia", "budget"),
    [
        ({}, "", 24),
        (V2, "", 6),
        (V1, "", 3),
        ({}, "10240\n10240\n", 18),
        ({}, "[N/A]\n", 24),
        (V2, "10240\n", 6),
        ({VRAM: 10 * GIB}, "", 9),
        ({VRAM: GIB // 2}, "", 24),
    ],
)
def test_auto_respects_a_cgroup_and_a_discrete_gpu(tmp_path, system, nvidia, budget):
    for name, text in system.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert other_machine(32 * GIB, tmp_path, nvidia).auto_bytes == budget * GIB


def test_a_budget_is_auto_a_size_or_a_share():
    machine = Machine(100, 70, "")
    assert [Budget.of(setting, machine).bytes for setting in (None, 5, Percent(50))] == [70, 5, 50]


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """`chat` has 8.5 GiB of weights and 128 KiB of KV cache a token; `embed` has 2.1 GiB of weights."""
    for engine in ENGINES.values():
        monkeypatch.setattr(engine, "installed", lambda env: True)
    files.gguf(tmp_path / "chat", tensors={"a": ("Q8_0", 2**17, 2**16)}, context_length=131072, **SHAPE)
    files.gguf(tmp_path / "embed", "bert", {"a": ("Q8_0", 2**16, 2**15)}, attention__causal=False, context_length=512)
    sizes = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
    files.mlx(tmp_path / "mlx", {"a.weight": ("F16", 2**16, 2**15)}, max_position_embeddings=131072, **sizes)
    windows = {"layer_types": (["sliding_attention"] * 7 + ["full_attention"]) * 4, "sliding_window": 8192}
    weights = {"a.weight": ("F16", 2**16, 2**15)}
    files.mlx(tmp_path / "sliding", weights, max_position_embeddings=131072, **sizes, **windows)
    files.gguf(tmp_path / "tiny", context_length=2048)

    def fit(gib, models, gpu=Gpu.METAL, running=()):
        (tmp_path / "c.yaml").write_text(f"discover: false\nmodels: {{{models}}}")
        budget = Budget.of(int(gib * GIB), Machine(0, 0, "", gpu))
        catalog = Assembly(load_settings(tmp_path / "c.yaml"), budget, running=running).catalog()
        fit.catalog = catalog
        return catalog.variants

    return fit


def total(variants):
    """The memory that the variants need with all their replicas, in GiB."""
    return sum(variant.footprint.of(variant.settings.replicas) for variant in variants) / GIB


def test_with_room_the_context_is_the_limit(fit):
    variants = fit(100, "a: chat, b: tiny, c: {source: chat, context: 100000}, d: {source: tiny, context: 100000}")
    assert [variant.context for variant in variants] == [65_536, 2048, 100_000, 2048]


def test_else_it_is_as_much_as_leaves_room_for_a_small_model(fit):
    (variant,) = fit(16, "a: chat")
    assert total([variant]) <= 14 < total([variant.with_context(variant.context + 512)])
    assert fit(16, "a: {source: chat, kv_bits: 8}")[0].context == 65_536 > variant.context


@pytest.mark.parametrize("gib", [11.4, 12, 14, 16])
def test_a_chat_model_leaves_room_for_the_embedding_model_whenever_both_can_fit(fit, gib):
    assert total(fit(gib, "a: chat, e: embed")) <= gib


def test_slots_share_one_pool_so_they_cost_a_full_attention_model_next_to_nothing(fit):
    four, one = fit(21, "a: mlx, b: {source: mlx, parallel: 1}")
    assert four.concurrency == 4
    assert four.context >= one.context - 1024 >= 32_768


def test_a_model_with_windows_gives_up_slots_for_context_unless_they_were_asked_for(fit):
    chosen, asked = fit(13, "a: sliding, b: {source: sliding, parallel: 4}")
    assert chosen.concurrency < asked.concurrency == 4
    assert chosen.context >= 32_768 > asked.context
    assert fit(100, "a: sliding")[0].concurrency == 4


def test_it_gives_up_checkpoints_only_after_its_slots(fit):
    roomy, cramped = (fit(gib, "a: sliding")[0] for gib in (13, 11))
    assert (roomy.concurrency, roomy.adapter.checkpoints) == (1, 3)
    assert (cramped.concurrency, cramped.adapter.checkpoints) == (1, 1)
    assert cramped.context >= 32_768


def test_a_model_that_fits_only_with_a_very_short_context_says_so(fit):
    short, asked, limited = fit(9, "a: chat, b: {source: chat, context: 512}, c: tiny")
    assert f"only with a context of {short.context:,} tokens" in short.notices[0]
    assert short.context < 4096
    assert asked.notices == limited.notices == ()
    assert [fit(gib, "a: chat")[0].notices for gib in (10, 100)] == [(), ()]


def test_a_worker_wires_its_own_reservation_or_nothing(fit):
    def wired(variant):
        command = variant.adapter.command("socket")
        return int(command[command.index("--wired") + 1])

    models = "a: mlx, b: {source: mlx, memory: 9GiB}, c: {source: mlx, wired: false}"
    estimated, given, unwired, *ggufs = fit(100, models + ", d: chat, e: {source: chat, wired: false}")
    assert [wired(each) for each in (estimated, given, unwired)] == [estimated.footprint.each, 9 * GIB, 0]
    assert ["GGML_METAL_NO_RESIDENCY" in each.adapter.environment({}, "socket") for each in ggufs] == [False, True]


def test_a_tight_budget_is_not_spent_on_a_model_that_cannot_fit_anyway(fit):
    assert fit(10, "a: chat, e: embed")[0].context >= 4096


def test_pinned_models_share_the_budget_and_others_get_the_rest(fit):
    a, b = fit(24, "a: {source: chat, pinned: true}, b: {source: chat, preload: true}")
    assert a.context == b.context > 4096
    assert total([a, b]) <= 22
    assert total(fit(24, "a: {source: chat, pinned: true, context: 32768}, b: chat")) <= 24


def test_a_running_pinned_model_keeps_its_context_when_another_model_appears(fit):
    (before,) = fit(16, "a: {source: chat, pinned: true}")
    both = "a: {source: chat, pinned: true}, e: embed"
    assert fit(16, both)[0].context < before.context
    assert fit(16, both, running=[before])[0].runs_like(before)


def test_mapped_weights_count_once_unless_each_worker_copies_them(fit):
    replicas = "a: {source: chat, replicas: 2, context: 512}"
    assert total(fit(100, replicas)) < 9.5
    assert total(fit(100, replicas, Gpu.DISCRETE)) > 17
    assert total(fit(100, "a: {source: chat, replicas: 2, memory: 1GiB}")) == 2


def test_a_model_that_can_never_fit_is_refused_with_the_numbers_and_a_context_that_would(fit):
    fit(12, "a: {source: chat, context: 65536}")
    with pytest.raises(HostlerError, match=r"needs 16\.\d GiB at a context of 65,536, .* is 12\.0 GiB") as caught:
        fit.catalog.select("a").able_to(frozenset())
    assert (caught.value.status, caught.value.code) == (400, "model_too_large")
    plain, quantised = map(int, re.findall(r"`context: (\d+)`", str(caught.value)))
    for settings in (f"context: {plain}", f"context: {quantised}, kv_bits: 8"):
        assert isinstance(fit(12, f"a: {{source: chat, {settings}}}")[0], Variant)
    assert fit(12, f"a: {{source: chat, context: {plain + 512}}}")[0].too_large


def test_or_with_a_quantisation_that_would(fit):
    assert "Q4_K_M or 4-bit MLX build would fit" in fit(6, "a: chat")[0].problem
    assert "No usual quantisation" in fit(1, "a: chat")[0].problem


def mlx_engine(folder, kv_bits=None, **config):
    info = describe(files.mlx(folder, **config))
    return MlxLm(model="m", info=info, context=32768, parallel=1, kv_bits=kv_bits, gpu=Gpu.METAL)


def test_mlx_leaves_a_sliding_windows_cache_unquantised_and_says_so(tmp_path):
    sliding = mlx_engine(tmp_path / "a", 8, layer_types=["sliding_attention", "full_attention"], sliding_window=128)
    plain = mlx_engine(tmp_path / "b", 8)
    assert ["--kv-bits" in each.command("s") for each in (sliding, plain)] == [False, True]
    assert "`kv_bits` has no effect" in sliding.as_installed({})[1]
    assert plain.as_installed({})[1] is None


def test_on_metal_large_heads_have_their_attention_scores_counted(tmp_path):
    small, large = (
        mlx_engine(tmp_path / str(size), num_attention_heads=16, num_key_value_heads=256 // size, head_dim=size)
        for size in (128, 256)
    )
    assert large.footprint.each - small.footprint.each > 16 * 512 * 32768 * 2
