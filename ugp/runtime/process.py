"""Initializing a worker process."""

import ctypes
import platform

import cv2

from ugp_envs.user_code import CodeBundle

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def prepare_process(code: CodeBundle | None = None) -> None:
    """Install the user's code, disable OpenCV's thread pool, and make malloc keep freed memory.

    By default glibc returns each large tensor to the kernel, which zeroes it again on reuse.
    """
    if code:
        code.install()
    cv2.setNumThreads(0)
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**30)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
