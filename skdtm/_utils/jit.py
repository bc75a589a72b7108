"""Numba decorators and cache. Import this module, and its dependents, only for large inputs."""

import hashlib
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core import event
from numba.core.caching import FunctionCache
from numba.extending import intrinsic, is_jitted
from tqdm import tqdm

from skdtm._utils.parallel import is_verbose

# Sums may be reordered, so that they vectorize. Infinities keep their IEEE semantics.
_JIT_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
}
_NO_WRAPPER_OPTIONS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_kernels: list[Any] = []


class _FaultTolerantCache(FunctionCache):
    """Numba's cache, in which a file that cannot be read or written is a cache miss."""

    def load_overload(self, *args: Any) -> Any:
        with suppress(Exception):
            return super().load_overload(*args)
        with suppress(OSError):
            self.flush()  # otherwise the corrupt index would prevent saving the new code
        return None

    def save_overload(self, *args: Any) -> None:
        with suppress(Exception):
            super().save_overload(*args)


def _get_module_sources(function: Callable[..., Any]) -> list[str]:
    """Return the source of each module that `function` is compiled from.

    Numba itself detects changes only in the module that defines `function`.
    """
    module_names = {__name__, function.__module__}
    for value in function.__globals__.values():
        if is_jitted(value):
            module_names.add(value.__module__)
    return [inspect.getsource(sys.modules[name]) for name in sorted(module_names)]


def jit_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on its first call, release the GIL, and cache the code on disk."""
    kernel = numba.njit(**_JIT_OPTIONS)(function)
    with suppress(OSError, RuntimeError):  # no source file, or no writable cache directory
        # Numba names its cache files after the function, so another build never loads these.
        cache_key = repr([*_get_module_sources(function), numba.__version__, sys.version]).encode()
        function.__qualname__ += "_" + hashlib.sha256(cache_key).hexdigest()[:12]
        kernel._cache = _FaultTolerantCache(function)
    _kernels.append(kernel)
    return kernel


def jit_subroutine(function: Callable[..., Any]) -> Any:
    """Compile a `function` that only compiled code calls. Omitting its Python wrapper saves time.

    It is inlined. Otherwise a call would run the subroutine's machine code in the process that
    compiled it, and the kernel's copy in a process that loaded the cache, and the two order their
    sums differently.
    """
    return numba.njit(**_JIT_OPTIONS, **_NO_WRAPPER_OPTIONS, forceinline=True)(function)


def jit_inline(function: Callable[..., Any]) -> Any:
    """Inline a single-caller `function` before compilation, so that it is compiled only once."""
    return numba.njit(**_JIT_OPTIONS, inline="always")(function)


def jit_intrinsic(function: Callable[..., Any]) -> Any:
    """Declare a subroutine that emits LLVM code. Its callers omit its first parameter."""
    return intrinsic(function)


def can_compile() -> bool:
    """Return False under NUMBA_DISABLE_JIT, where the kernels would run as very slow Python."""
    return not numba.config.DISABLE_JIT  # type: ignore[attr-defined]


class _CompileListener(event.Listener):
    """Reports each compilation in verbose mode. A cache hit emits no event."""

    def on_start(self, compilation: event.Event) -> None:
        kernel = compilation.data["dispatcher"]
        if kernel in _kernels and is_verbose.get():
            message = f"skdtm: compiling {kernel.__name__}. Later runs load it from a cache."
            tqdm.write(message, file=sys.stderr)

    def on_end(self, compilation: event.Event) -> None:
        pass


event.register("numba:compile", _CompileListener())
