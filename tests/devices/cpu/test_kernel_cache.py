"""The kernel cache, the choice of an instruction set, and the reuse of memory."""

import ctypes
import weakref
from unittest import mock

import numpy as np
import pytest

import minidl as md
from minidl.devices.cpu import isa, kernel_cache, memory, threads
from minidl.devices.cpu.device import CpuDevice
from minidl.devices.cpu.llvm.builder import Builder, Pointer
from minidl.devices.cpu.llvm.values import I64
from minidl.support import files

GENERIC = isa.ISAS["generic"]


def storing(number):
    b = Builder(GENERIC)
    b.store(Pointer(b, I64, "%arguments"), b.constant(I64, number))
    return b.source()


def result_of(kernel):
    word = ctypes.c_int64()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(kernel.address)(ctypes.addressof(word))
    return word.value


def compilations(number):
    """How often a new process would compile this kernel. It must come out right either way."""
    with mock.patch.object(kernel_cache, "machine_code", wraps=kernel_cache.machine_code) as compile:
        assert result_of(kernel_cache.load.__wrapped__(storing(number), GENERIC)) == number
    return compile.call_count


def test_a_kernel_is_compiled_once_for_each_processor(cache_folder):
    assert [compilations(1), compilations(1), compilations(2)] == [1, 0, 1]
    with mock.patch.object(kernel_cache.llvm, "get_host_cpu_name", return_value="another"):
        assert compilations(1) == 1


def test_kernels_compiled_side_by_side_are_each_right(cache_folder):
    numbers = range(1000, 1100)
    kernel_cache.load_all([storing(number) for number in numbers], GENERIC, threads=8)
    assert [compilations(number) for number in numbers] == [0] * len(numbers)


@pytest.mark.parametrize("damage", ["empty", "cut short", "one bit", "another kernel's"])
def test_a_damaged_file_is_a_miss_and_is_replaced(cache_folder, damage):
    compilations(1)
    (file,) = (cache_folder / "cpu").iterdir()
    compilations(2)
    (other,), data = set(file.parent.iterdir()) - {file}, file.read_bytes()
    flipped = data[:99] + bytes([data[99] ^ 1]) + data[100:]
    file.write_bytes({"empty": b"", "cut short": data[:-9], "one bit": flipped}.get(damage, other.read_bytes()))
    assert [compilations(1), compilations(1)] == [1, 0]


def test_a_folder_that_cannot_be_written_costs_one_warning(cache_folder):
    cache_folder.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="MINIDL_CACHE_DIR") as caught:
        assert [compilations(1), compilations(1)] == [1, 1]
    assert len(caught) == 1


def test_an_overgrown_folder_is_trimmed(cache_folder, monkeypatch):
    (cache_folder / "cpu").mkdir(parents=True)
    for number in range(11):
        (cache_folder / "cpu" / str(number)).touch()
    monkeypatch.setattr(files, "CACHED_KERNELS", 10)
    compilations(1)
    assert len(list((cache_folder / "cpu").iterdir())) == 7


def test_eviction_unloads_a_kernel_unless_a_launch_holds_it():
    step, x = md.compile(lambda x: x * 3 + x), np.ones(5, np.float32)
    step(x)
    kernel_cache.load(storing(7), GENERIC)
    kernel_cache.load.cache_clear()
    unused = weakref.ref(kernel_cache._unused_libraries[-1])
    assert result_of(kernel_cache.load(storing(8), GENERIC)) == 8
    assert unused() is None
    assert step(x).numpy().tolist() == [4] * 5


@pytest.mark.parametrize("triple", ["arm64-apple-darwin23.0.0", "aarch64-unknown-linux-gnu"])
def test_on_arm_the_threads_order_their_memory_and_fetch_new_code_afresh(triple):
    arm = isa.ISAS["neon"]._replace(triple=triple)
    for generate in (threads._leader, threads._worker):
        assert kernel_cache.machine_code(generate(arm), arm)
        module = kernel_cache.llvm.parse_assembly(generate(arm))
        words = set(kernel_cache._machine(arm, True, 0).emit_assembly(module).split())
        assert words >= {"ldar", "stlr", "isb"}


def test_the_instruction_set_can_be_lowered_and_is_part_of_the_context(monkeypatch):
    monkeypatch.setenv("MINIDL_ISA", " Generic ")
    assert isa.chosen() is GENERIC
    assert len({CpuDevice(each).hardware for each in isa.runnable()}) == len(isa.runnable())
    for name in ("sse9", next(name for name, each in isa.ISAS.items() if each not in isa.runnable())):
        monkeypatch.setenv("MINIDL_ISA", name)
        with pytest.raises(md.MinidlError, match=f"MINIDL_ISA is '{name}'.*generic"):
            isa.chosen()


def test_memory_is_reused_only_once_nothing_looks_into_it():
    x = md.tensor(np.ones(2**16, np.float32), CpuDevice(GENERIC))
    shared = np.from_dlpack(x + 1)[5:]
    address = shared.ctypes.data - 20
    other = x + 2
    assert other._storage.address != address and (shared == 2).all()
    del shared
    assert (x + 3)._storage.address == address


def test_ever_changing_sizes_hold_bounded_memory():
    device = CpuDevice(GENERIC)
    for size in np.geomspace(2**16, 2**25, 300).astype(int).tolist():
        assert device.allocate(size).nbytes == size
        assert device.recycler.idle_bytes() <= memory.SLACK
