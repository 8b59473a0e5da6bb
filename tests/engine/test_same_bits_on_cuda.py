"""The same bits from the CUDA kernels. A GPU tries every way for every family. Triton's
interpreter is slow, so there a few small models generate and echo."""

import pytest
import torch

from logprobe_workers.engine.pools import Pools
from logprobe_workers.engine.runners.packed import PackedRunner
from logprobe_workers.engine.startup.parts import with_parts
from logprobe_workers.engine.startup.selection import build_runner
from logprobe_workers.messages.jobs import Sampling, Views
from tests.support.bench import Bench, assert_reports_match, job
from tests.support.families import PACKED, RECURRENT, WINDOW, family_model
from tests.support.oracle import assert_close
from tests.support.rollouts import assert_routes_match, masks_of, sampled_from
from tests.support.same_bits import Trial, awkward_model, load_adapters

pytest.importorskip("triton")

from tests.support.triton_interpreter import HARDWARE, interpreter_without_gpu  # noqa: F401


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", PACKED | RECURRENT)
def test_every_way_gives_the_same_bits(name, precision, tmp_path):
    runner = build_runner(awkward_model(name).cuda(), WINDOW, HARDWARE.in_precision(precision))
    assert runner.varies_because is None, runner.reason
    Trial(runner, 0).run()
    Trial(runner, 1, adapters=load_adapters(runner, awkward_model(name), tmp_path)).run()


@pytest.mark.parametrize(
    ("name", "precision", "has_adapters"),
    [
        ("gpt_neox", torch.float32, True),
        ("gpt_oss", torch.float32, False),
        ("deepseek_v3", torch.float32, False),
        ("granite4", torch.float32, False),
        ("qwen3_5", torch.bfloat16, False),
    ],
    ids=str,
)
def test_generated_together_equals_echoed_alone(name, precision, has_adapters, tmp_path):
    hardware = HARDWARE.without("graphs").in_precision(precision)
    # Without start-up's comparisons, which would take most of the time.
    runner = PackedRunner(family_model(name).to(hardware.backend.device), WINDOW, hardware.backend)
    runner.allocate(Pools(8, 8, WINDOW))
    runner.use(with_parts(hardware.backend, hardware.parts))
    adapters = load_adapters(runner, family_model(name), tmp_path) if has_adapters else (0, 0)
    bench, jobs = Bench(runner), [job([n, 6, 7], max_tokens=2, top_k=1) for n in range(3)]
    tasks = [bench.add(each, adapter=number) for each, number in zip(jobs, adapters, strict=False)]
    bench.finish()
    if precision == torch.float32:
        assert_reports_match(bench.reports(tasks[0]), jobs[0], family_model(name))
    [report], alone = bench.reports(tasks[1]), Bench(runner)
    echo = alone.add(job([1, 6, 7, *report.generated["ids"]], top_k=1), adapter=adapters[1])
    alone.finish()
    expected = [*report.scored["logprobs"], *report.generated["logprobs"]]
    assert alone.reports(echo)[0].scored["logprobs"].tolist() == expected
    if name == "deepseek_v3":  # the prompt is cached, so only the head runs
        views = Views(temperature=0.7, processed=True, sampling_mask=True, routed_experts=True)
        asked = job([1, 6, 7], max_tokens=1, sampling=Sampling(0.7, top_p=0.8, seed=0), views=views)
        [report] = alone.run(asked)
        assert_routes_match([report], asked, family_model(name))
        rows = sampled_from(family_model(name), [1, 6, 7], report.generated["ids"], 0.7, top_p=0.8)
        assert [report.generated["sampling_masks"][0].tolist()] == masks_of(rows)
        assert_close(report.generated["logprobs"], rows[0, report.generated["ids"]])
