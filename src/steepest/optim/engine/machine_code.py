"""Turns a CPU kernel's source into a callable, through a disk cache of its machine code.

Numba is imported only to compile. Loading cached code takes just llvmlite, Numba's binding of LLVM.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch.torch_version import TorchVersion

from steepest.optim.engine.source import IS_X86, define_kernel

_ENTRY = "steepest_kernel"
_DIGEST_SIZE = hashlib.sha256().digest_size
_lock = threading.RLock()

if hasattr(os, "register_at_fork"):  # A child forked in mid-compilation would inherit locks that nobody releases.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class NativeFunction(NamedTuple):
    call: Callable[[int], None]
    address: int
    engine: Any  # It owns the code's memory.


@functools.cache
def is_available() -> bool:
    """Tell whether kernels can be made. A script's own environment may lack these packages, or have old ones."""
    if not all(map(importlib.util.find_spec, ["llvmlite", "numba", "platformdirs"])):
        return False
    import llvmlite

    return TorchVersion(llvmlite.__version__) >= "0.44"  # Each version of Numba goes with one of llvmlite.


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("STEEPEST_CACHE") or platformdirs.user_cache_dir("steepest")) / "kernels"


def converts_float16() -> bool:
    """Whether the processor has instructions for float16, without which the code would need a support library."""
    triple, _, features = _host()
    return triple.startswith(("aarch64", "arm64")) or "+f16c" in features


@functools.cache
def load(source: str) -> NativeFunction:
    """The function `kernel(job)` of the source, compiled for this processor."""
    with _lock:
        key = hashlib.sha256(_toolchain() + source.encode()).hexdigest()
        path = cache_folder() / f"{key}.bin"
        code = _read(path)
        if code is None:
            code = _target_machine().emit_object(compile_module(source))
            _write(path, code)
        return _link(code)


def compile_module(source: str) -> Any:
    """The kernel as an optimised LLVM module."""
    import numba

    from steepest.optim.engine import intrinsics

    signature = numba.void(numba.types.CPointer(numba.int64))
    compiled = numba.cfunc(signature, error_model="numpy")(define_kernel(source, vars(intrinsics)))
    module = _llvm().parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = _ENTRY
    return module


def _link(code: bytes) -> NativeFunction:
    llvm = _llvm()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(_ENTRY)
    return NativeFunction(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), address, engine)


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, code = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
    return code if checksum == _checksum(path, code) else None


def _write(path: Path, code: bytes) -> None:
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            draft.write_bytes(_checksum(path, code) + code)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@functools.cache
def _host() -> tuple[str, str, str]:
    llvm = _llvm()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system, and then goes by the processor's name.
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def _target_machine() -> Any:
    triple, cpu, features = _host()
    target = _llvm().Target.from_triple(triple)
    relocation = "static" if IS_X86 else "default"
    return target.create_target_machine(cpu, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True)


@functools.cache
def _toolchain() -> bytes:
    """All that decides the machine code, apart from the kernel's source."""
    import llvmlite

    here = Path(__file__)
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    description = repr((llvmlite.__version__, _host(), settings)).encode()
    return description + here.read_bytes() + here.with_name("intrinsics.py").read_bytes()
