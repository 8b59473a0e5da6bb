from importlib import import_module
from pathlib import Path

import pytest

from logprobe_workers.engine.startup.parts import with_parts
from tests.support.fake_gpu import fake_gpu


class _Modules:
    """A package's modules as attributes, imported when they are first used."""

    def __init__(self, package):
        self._package = import_module(package).__name__

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return import_module(f"{self._package}.{name}")


@pytest.fixture(scope="session")
def x86_by_lanes(tmp_path_factory):
    """The kernels with AVX-512's and with AVX2's vectors. The width that this CPU does not have is
    a copy of their package, which LLVM fits to its registers."""
    from logprobe_workers.engine.kernels.x86 import simd

    (copy := tmp_path_factory.mktemp("kernels") / "other_x86").mkdir()
    for path in Path(simd.__file__).parent.glob("*.py"):
        source = path.read_text().replace('"+avx512f" in', '"+avx512f" not in')
        (copy / path.name).write_text(source.replace(simd.__package__, copy.name))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(copy.parent)
        return {own.simd.LANES: own for own in map(_Modules, (simd.__package__, copy.name))}


@pytest.fixture(params=[32, 16], ids=["AVX-512", "AVX2"])
def x86(request, x86_by_lanes):
    return x86_by_lanes[request.param]


@pytest.fixture
def wide_x86(x86_by_lanes):
    return x86_by_lanes[32]


@pytest.fixture
def launches(monkeypatch):
    """Kernels are noted instead of run."""
    noted = []

    def note(kernel, *arguments, grid, warmup, **keywords):
        noted.append((kernel, dict(zip(kernel.arg_names, arguments, strict=False)) | keywords))

    monkeypatch.setattr("triton.JITFunction.run", note)
    return noted


@pytest.fixture
def on_meta():
    """Without graphs, which only repeat what runs here."""
    hardware = fake_gpu("meta").without("graphs")
    return with_parts(hardware.backend, hardware.parts)
