"""The CountSketch of a long slice, computed while the slice is copied."""

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.compiled.jit import compile_kernel


@compile_kernel
def copy_and_sketch(
    cells: HostArray, copy: HostArray, signs: HostArray, sketch: HostArray, start: int, stop: int
) -> None:
    """Write ``sketch[start:stop]``, and write the ``cells`` that it reads into ``copy``.

    ``sketch[j]`` is the sum of ``(signs * cells)[j::len(sketch)]``.
    """
    sums = sketch[start:stop]
    for j in range(len(sums)):
        sums[j] = 0.0
    for offset in range(start, len(cells), len(sketch)):
        source, target, sign = cells[offset : offset + len(sums)], copy[offset:], signs[offset:]
        for j in range(len(source)):
            sums[j] += sign[j] * source[j]
            target[j] = source[j]
