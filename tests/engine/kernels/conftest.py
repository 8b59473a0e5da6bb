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


@pytest.fixture(scope="session", params=["own width", "other width"])
def x86(request, tmp_path_factory):
    """The kernels with AVX-512's and with AVX2's vectors. The width that this CPU does not have is
    a copy of their package, which LLVM fits to its registers."""
    from logprobe_workers.engine.kernels.x86 import simd

    package = simd.__package__
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "other width":
            (copy := tmp_path_factory.mktemp("kernels") / "other_x86").mkdir()
            for path in Path(simd.__file__).parent.glob("*.py"):
                source = path.read_text().replace('"+avx512f" in', '"+avx512f" not in')
                (copy / path.name).write_text(source.replace(package, copy.name))
            patch.syspath_prepend(copy.parent)
            package = copy.name
        modules = _Modules(package)
    assert (modules.simd.LANES == simd.LANES) == (request.param == "own width")
    return modules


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
