"""What `NvidiaDriver` hands to CUDA, through the real bindings and a library that only prints."""

import subprocess
from pathlib import Path

import pytest

from support.helpers import python

LIBRARY = r"""
#include <stdio.h>
#include <string.h>

static int initialize(unsigned flags) { return flags; }
static int get_device(int* device, int index) { return *device = index, 0; }
static int retain(long* context, int device) { return *context = 100 + device, 0; }
static int push(long context) { return printf("push %ld\n", context), 0; }
static int pop(long* context) { return puts("pop"), 0; }
static int load(long* module, const char* code) {
  return *module = 7, printf("%.3s\n", code + 1), 0;
}
static int find(long* kernel, long module, const char* name) {
  return *kernel = module * 10, strcmp(name, "move") ? 500 : 0;
}
static int launch(long kernel, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned one,
                  unsigned other, unsigned shared, long stream, long** arguments, void* extra) {
  printf("%ld: %u %u %u, %u %u %u, %u %ld %d:", kernel, x, y, z, threads, one, other, shared,
         stream, extra != 0);
  for (int i = 0; i < 5; i++) printf(" %ld", *arguments[i]);
  return puts(""), 0;
}

int cuGetProcAddress_v2(const char* name, void** found, int version, long flags, int* status) {
#define OFFER(symbol, function) if (!strcmp(name, #symbol)) *found = function;
  *found = 0;
  OFFER(cuInit, initialize) OFFER(cuDeviceGet, get_device) OFFER(cuDevicePrimaryCtxRetain, retain)
  OFFER(cuCtxPushCurrent, push) OFFER(cuCtxPopCurrent, pop) OFFER(cuModuleLoadData, load)
  OFFER(cuModuleGetFunction, find) OFFER(cuLaunchKernel, launch)
  return *found ? 0 : 500;
}
"""

SCRIPT = """
import contextlib, sys, types, torch
from benchmarl.compilation.backends.cuda.driver import NvidiaDriver
from benchmarl.compilation.backends.cuda.encode import ROUTINE_SOURCE
from benchmarl.compilation.ir.graph import BackendUnavailable

torch.cuda.get_device_capability = lambda device: (9, 0)
torch.cuda.device = lambda device: contextlib.nullcontext()
torch.cuda.current_stream = lambda device: types.SimpleNamespace(cuda_stream=STREAM)
driver = NvidiaDriver(torch.device("cuda:1"))
kernel = driver.find_kernel(ROUTINE_SOURCE, "move")
with driver.activate():
    for STREAM in (0, 2**40):
        driver.launch(kernel, 3, 2, [2**47, 9, 4, 0, 1])
try:
    driver.find_kernel(ROUTINE_SOURCE, "missing")
except BackendUnavailable as error:
    print(error, file=sys.stderr)
"""


@pytest.mark.slow
def test_a_kernel_is_loaded_once_and_launched_with_its_grid_stream_and_arguments():
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", "libcuda.so.1"]
    subprocess.run(command, input=LIBRARY, text=True, check=True)
    result = python("-c", SCRIPT, env={"LD_LIBRARY_PATH": str(Path.cwd())})
    launches = [f"70: 3 2 1, 64 1 1, 0 {stream} 0: {2**47} 9 4 0 1" for stream in (0, 2**40)]
    expected = ["push 101", "ELF", "pop", "push 101", *launches, "pop", "push 101", "pop"]
    assert result.stdout.splitlines() == expected
    assert "CUDA does not load our kernels (CUDA_ERROR_NOT_FOUND)" in result.stderr
