"""A corrupt, stale or unwritable Numba cache causes a recompilation, never an error."""

import importlib
import os
import sys
import zipfile
from unittest import mock

import numba
import pytest

from skdtm._utils import jit
from skdtm._utils.parallel import verbosity_context

SOURCE = """
from typing import NamedTuple
from skdtm._utils.jit import jit_kernel

class Buffer(NamedTuple):
    size: int

@jit_kernel
def kernel(buffer):
    return buffer.size + 1

def run():
    return kernel(Buffer(1))
"""


@pytest.fixture
def import_kernel_module(tmp_path, monkeypatch):
    """Return a function that reimports a single-kernel module, as a new process would."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.syspath_prepend(tmp_path)

    def import_kernel_module(source=SOURCE):
        path = tmp_path / "kernel_module.py"
        if source is not None and (not path.exists() or path.read_text() != source):
            path.write_text(source)
        sys.modules.pop("kernel_module", None)
        importlib.invalidate_caches()
        return importlib.import_module("kernel_module")

    return import_kernel_module


def has_cache_hit(module):
    return module.run() == 2 and bool(module.kernel.stats.cache_hits)


def test_jit_kernel_loads_from_cache_on_second_import(import_kernel_module):
    assert [has_cache_hit(import_kernel_module()) for _ in range(2)] == [False, True]


def test_compilation_is_reported_only_in_verbose_mode(import_kernel_module, capsys):
    import_kernel_module().run()
    assert capsys.readouterr().err == ""
    with verbosity_context(1), verbosity_context(0):
        import_kernel_module(SOURCE.replace("Buffer", "RenamedBuffer")).run()
    assert capsys.readouterr().err.count("compiling kernel") == 1


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("fraction", [0, 0.5])
def test_cache_replaces_truncated_file(suffix, fraction, import_kernel_module, tmp_path):
    import_kernel_module().run()
    (path,) = tmp_path.rglob(f"*.{suffix}")
    os.truncate(path, int(fraction * path.stat().st_size))
    assert [has_cache_hit(import_kernel_module()) for _ in range(2)] == [False, True]


def test_jit_compiles_when_disk_is_full(import_kernel_module):
    with mock.patch("os.replace", side_effect=OSError(28, "No space left on device")) as replace:
        assert import_kernel_module().run() == 2
    assert replace.called


def test_jit_compiles_from_zip_without_writable_cache_directory(
    import_kernel_module, tmp_path, monkeypatch
):
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
        archive.writestr("kernel_module.py", SOURCE)
    monkeypatch.syspath_prepend(tmp_path / "code.zip")
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, os.devnull)
    assert import_kernel_module(None).run() == 2


def test_cache_is_invalidated_when_argument_type_is_renamed(import_kernel_module):
    import_kernel_module().run()
    renamed_source = SOURCE.replace("Buffer", "RenamedBuffer")
    assert [has_cache_hit(import_kernel_module(renamed_source)) for _ in range(2)] == [False, True]


def test_cache_is_invalidated_when_jit_options_change(import_kernel_module, monkeypatch):
    import_kernel_module().run()
    original_getsource = jit.inspect.getsource
    monkeypatch.setattr(
        jit.inspect, "getsource", lambda m: original_getsource(m).replace('"nsz"', '"arcp"')
    )
    assert not has_cache_hit(import_kernel_module())


def test_cache_is_invalidated_when_imported_subroutine_changes(import_kernel_module, tmp_path):
    source = "from subroutine_module import add_increment\n" + SOURCE.replace(
        "buffer.size + 1", "add_increment(buffer.size)"
    )
    for increment in (1, 20):
        (tmp_path / "subroutine_module.py").write_text(
            "from skdtm._utils.jit import jit_subroutine\n"
            f"@jit_subroutine\ndef add_increment(size): return size + {increment}\n"
        )
        sys.modules.pop("subroutine_module", None)
        assert import_kernel_module(source).run() == 1 + increment
