"""Each accelerated part is checked at start-up, falls back by itself, and says so."""

import os
from dataclasses import replace

import pytest
import torch

from logprobe.cli import create_parser, read_arguments
from logprobe_workers.engine.kernels.program import AttentionRule
from logprobe_workers.engine.kernels.reference.attention import ReferenceAttention
from logprobe_workers.engine.kernels.reference.draw import draw
from logprobe_workers.engine.kernels.reference.summary import summarise
from logprobe_workers.engine.kernels.slot_table import SlotTable
from logprobe_workers.engine.runners import joining
from logprobe_workers.engine.startup import comparison, hardware
from logprobe_workers.engine.startup.selection import build_runner
from logprobe_workers.messages.options import PartName
from tests.support.bench import Bench, assert_reports_match, cpu_runner, job
from tests.support.fake_gpu import fake_gpu, only
from tests.support.families import PACKED, PLAIN, WINDOW, family_model

ECHO = job(list(range(300, 330)), max_tokens=3, top_k=2)


def assert_exact(runner, name="llama"):
    assert runner.kind == "packed"
    assert_reports_match(Bench(runner).run(ECHO), ECHO, family_model(name))


def with_stand_in(name, checked=True, **changes):
    """One part does other work; joined projections stand for the sound ones beside it."""
    own = only(fake_gpu(), name, "joined-projections")
    check = {} if checked else {"check": None}
    parts = [
        replace(x, changes=lambda: changes, **check) if x.name == name else x for x in own.parts
    ]
    return replace(own, parts=tuple(parts))


class Unscaled(ReferenceAttention):
    def __call__(self, layer, *others):
        return super().__call__(replace(layer, rule=AttentionRule(1.0)), *others)


def biased_summary(logits, count):
    rows, best, ids = summarise(logits, count)
    return replace(rows, log_sums=rows.log_sums + 1e-4), best, ids


def changed_draw(**settings):
    def changed(logits, own, *others):
        own = own.copy()
        own[list(settings)] = tuple(settings.values())
        return draw(logits, own, *others)

    return changed


def wrong_compiler(graph, _):
    return lambda *inputs: [1.5 * output for output in graph(*inputs)]


@pytest.mark.parametrize(
    ("name", "checked", "changes", "words"),
    [
        ("attention", True, {"attention": Unscaled}, "it differs from PyTorch's attention"),
        ("attention", False, {"attention": Unscaled}, "its logprobs differ"),
        ("head", True, {"summarise": biased_summary}, "its best tokens or their logprobs differ"),
        ("sampler", True, {"draw": changed_draw(min_p=0)}, "its probabilities differ"),
        ("sampler", True, {"draw": changed_draw(sample=0)}, "its seeded draws differ"),
        ("compiled-layers", True, {"compiler": wrong_compiler}, "its logprobs differ"),
        ("compiled-layers", True, {"compiler": lambda *_: 1 / 0}, "BackendCompilerFailed"),
    ],
)
def test_a_wrong_part_alone_is_left_out(caplog, name, checked, changes, words):
    runner = build_runner(family_model("llama"), WINDOW, with_stand_in(name, checked, **changes))
    assert f"(joined-projections); {name} failed: {words}" in runner.reason
    assert f"The engine runs without {name}" in caplog.text
    assert_exact(runner)


def test_wrongly_joined_projections_are_left_out(monkeypatch):
    forward = joining.JoinedProjection.forward
    monkeypatch.setattr(joining.JoinedProjection, "forward", lambda *given: 2 * forward(*given))
    runner = build_runner(
        family_model("llama"), WINDOW, only(fake_gpu(), "joined-projections", "overlap")
    )
    assert "(overlap); joined-projections failed: its logprobs differ" in runner.reason
    assert_exact(runner)


def test_overlap_that_feeds_the_wrong_token_is_left_out(monkeypatch):
    append = SlotTable.append
    monkeypatch.setattr(
        SlotTable, "append", lambda table, ids, *rest: append(table, ids.abs(), *rest)
    )
    runner = build_runner(family_model("llama"), WINDOW, only(fake_gpu(), "overlap"))
    assert "; overlap failed: it generates other numbers" in runner.reason
    assert_exact(runner)


def test_without_triton_the_other_parts_remain():
    # Outside its interpreter, Triton cannot launch on a CPU.
    runner = build_runner(family_model("gemma2"), WINDOW, fake_gpu().without("compiled-layers"))
    assert "(joined-projections, overlap); attention failed: " in runner.reason
    assert_exact(runner, "gemma2")


def test_every_part_has_a_switch():
    names = {part.name for own in (fake_gpu(), hardware.cpu()) for part in own.parts}
    assert names | {"native-layers"} == set(PartName.__args__)
    parsed = create_parser().parse_args(["serve", "--without", "graphs", "head"])
    assert read_arguments(parsed)[0].models[0].options().without == ["graphs", "head"]


@pytest.mark.parametrize("chosen", [False, True])
def test_compiled_code_is_kept_beyond_a_reboot(monkeypatch, tmp_path, chosen):
    before = "/chosen" if chosen else hardware.default_cache_dir()
    monkeypatch.setattr(
        os, "environ", {"XDG_CACHE_HOME": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": before}
    )
    hardware._keep_compiled_code()
    expected = before if chosen else str(tmp_path / "logprobe/inductor")
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", PACKED | PLAIN)
def test_sound_runners_pass_the_tight_comparison_in_half_precision(caplog, name, dtype):
    runner = cpu_runner(family_model(name).to(dtype))
    assert runner.kind == ("packed" if name in PACKED else "plain"), runner.reason
    assert "float32" not in runner.reason + caplog.text
    assert "cache is not usable" not in runner.reason


def test_the_standard_for_half_precision_is_the_float32_model():
    model = family_model("llama").bfloat16()
    exact = comparison.Comparison(model, WINDOW)._exact
    assert model.dtype == torch.bfloat16
    torch.testing.assert_close(exact, comparison.Comparison(model.float(), WINDOW)._expected)


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.bfloat16, 0.1), (torch.float16, 0.01)], ids=str
)
def test_a_small_fault_shows_in_half_precision(dtype, error):
    class Overscaled(ReferenceAttention):
        def __call__(self, layer, *others):
            rule = AttentionRule(layer.rule.scale * (1 + error))
            return super().__call__(replace(layer, rule=rule), *others)

    faulty = with_stand_in("attention", checked=False, attention=Overscaled)
    runner = build_runner(family_model("llama").to(dtype), WINDOW, faulty)
    assert "attention failed: its error against float32 is" in runner.reason
