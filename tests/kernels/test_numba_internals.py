"""What the CPU kernels assume of Numba's private interfaces, so that a new version of Numba fails here by name."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numba
import numpy as np
import pytest
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock

from kimi_k3.kernels import cpu_compile, numba_internals
from kimi_k3.kernels.cpu_runtime import as_i64, helper

PACKAGE = Path(numba_internals.__file__).parents[1]
RUN_A_KERNEL = """
import torch
from kimi_k3.kernels.cpu_routing import sort_choices
assert sort_choices(torch.tensor([[2, 0, 1]]), 3)[0].tolist() == [0, 1, 2]
"""


def numba_cache_files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.nb[ic]")}


def test_the_target_is_a_triple_a_name_and_signed_features():
    target = numba_internals.compile_target()
    assert target.triple == llvm.get_process_triple()
    assert target.cpu_name == (numba.config.CPU_NAME or llvm.get_host_cpu_name())
    assert all(feature[0] in "+-" for feature in target.features.split(",") if feature)


def test_a_function_is_declared_once_and_constant_bytes_keep_their_name():
    module = ir.Module()
    signature = ir.FunctionType(ir.VoidType(), [])
    declared = numba_internals.declare_function(module, signature, "f")
    assert numba_internals.declare_function(module, signature, "f") is declared
    table = numba_internals.add_constant_bytes(module, "table", b"abc")
    assert module.globals["table"] is table
    assert table.global_constant
    assert 'c"abc"' in str(module)


def test_an_intrinsic_may_have_no_result():
    @numba.extending.intrinsic
    def do_nothing(typing_context):
        return numba.void(), lambda context, *_: numba_internals.void_result(context)

    assert numba.njit(lambda: do_nothing())() is None


def test_without_the_allocator_a_function_cannot_allocate():
    with pytest.raises(Exception, match="NRT"):
        numba.njit(**numba_internals.WITHOUT_ALLOCATOR)(lambda: np.empty(3))()


def test_an_object_file_runs_in_an_engine_of_its_own(tmp_path, monkeypatch):
    @helper
    def double(x):
        return 2 * x

    def store_double(address, x):
        as_i64(address)[0] = double(x)

    monkeypatch.setattr(cpu_compile.constants, "HF_ASSETS_CACHE", str(tmp_path))
    function = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(cpu_compile.address_of(store_double))
    result = ctypes.c_int64()
    function(ctypes.addressof(result), 21)
    assert result.value == 42


def test_linking_holds_the_compilers_lock():
    with numba_internals.linking():
        assert global_compiler_lock.is_locked()
    assert not global_compiler_lock.is_locked()


def test_caching_goes_to_the_given_folder_and_leaves_the_users_setting(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "users"))

    @numba.njit
    def increment(x):
        return x + 1

    numba_internals.enable_caching_in(increment, tmp_path / "ours")
    assert increment(1) == 2
    assert numba_cache_files(tmp_path / "ours")
    assert str(tmp_path / "users") == numba.config.CACHE_DIR
    assert not (tmp_path / "users").exists()


@pytest.mark.parametrize("is_writable", [True, False])
@pytest.mark.slow
def test_running_a_kernel_writes_no_cache_into_the_package(tmp_path, is_writable):
    assets = tmp_path / "assets"
    if not is_writable:
        assets.touch()  # A file in the folder's place stops root too, which permissions would not.
    environment = os.environ | {"HF_ASSETS_CACHE": str(assets)}
    environment.pop("NUMBA_CACHE_DIR", None)
    before = numba_cache_files(PACKAGE)
    subprocess.run([sys.executable, "-c", RUN_A_KERNEL], env=environment, check=True)
    assert numba_cache_files(PACKAGE) == before
    assert bool(numba_cache_files(tmp_path)) == is_writable
