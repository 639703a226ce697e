"""Reusing freed tensor memory on the CPU, as torch does by itself on a GPU."""

import ctypes
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from mallopt(3)
_LARGEST_HEAP_BLOCK = 32 * 2**20  # the most that glibc allows, and where its own adaptive limit ends up
_NEVER = -1


def keep_freed_memory(device: torch.device, keep: bool) -> None:
    """Tell glibc whether to keep what is freed.

    It otherwise hands a micro-batch's activations, or a token's logits, back to the system each time, and the next
    pays a page fault for every 4 kB of them.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, _NEVER if keep else 2 * _LARGEST_HEAP_BLOCK)
