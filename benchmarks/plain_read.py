"""Every byte of some files once, in long runs on all cores: python plain_read.py FILE..."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

RUN, PIECE = 16 << 20, 1 << 20


def read(descriptor: int, start: int) -> None:
    buffer = bytearray(PIECE)
    for offset in range(start, start + RUN, PIECE):
        os.preadv(descriptor, [buffer], offset)


with ThreadPoolExecutor(os.cpu_count()) as pool:
    for path in sys.argv[1:]:
        descriptor = os.open(path, os.O_RDONLY)
        for start in range(0, os.fstat(descriptor).st_size, RUN):
            pool.submit(read, descriptor, start)
