"""A CUDA process that takes memory until it is refused or has enough, and prints the MiB it got."""

import ctypes
import sys

STEP_MIB = 50
OUT_OF_MEMORY = 2


def check(code):
    if code:
        sys.exit(f"CUDA error {code}")


def main(enough_mib):
    cuda = ctypes.CDLL("libcuda.so.1")
    device, context, address = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
    check(cuda.cuInit(0))
    check(cuda.cuDeviceGet(ctypes.byref(device), 0))
    check(cuda.cuCtxCreate_v2(ctypes.byref(context), 0, device))
    taken_mib = 0
    while taken_mib < enough_mib:
        code = cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(STEP_MIB * 2**20))
        if code == OUT_OF_MEMORY:
            break
        check(code)
        taken_mib += STEP_MIB
    print(taken_mib)


if __name__ == "__main__":
    main(int(sys.argv[1]))
