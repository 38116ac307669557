"""One launch for an operation on hundreds of arrays, such as all gradients of a model.

The kernel gets a table of the arrays' addresses. Each thread takes every n-th value of each array.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from chainer.backends import cuda

_MAX_THREADS = 1 << 17


def can_take(arrays: Iterable[object]) -> bool:
    """Whether there is an array, and all are contiguous float32 ones on one GPU."""
    devices, single = set(), np.dtype(np.float32)
    for array in arrays:
        if not isinstance(array, cuda.ndarray):
            return False
        if array.dtype != single or not array.flags.c_contiguous:
            return False
        devices.add(array.data.device_id)
    return len(devices) == 1


@dataclass(frozen=True)
class Operation:
    """`body` is C code for one value of each of `arrays`. It may use `total` and `shared`."""

    name: str
    arrays: tuple[str, ...]
    numbers: tuple[str, ...]
    body: str

    def __call__(
        self,
        rows: Sequence[Sequence[cuda.ndarray]],
        numbers: Sequence[Sequence[float]] = (),
        shared: "cuda.ndarray | float" = 0,
    ) -> cuda.ndarray:
        """A row has arrays of one size, and its own numbers. Returns each thread's `total`."""
        cupy = cuda.cupy
        table = np.array([[row[0].size, *(a.data.ptr for a in row)] for row in rows], np.int64)
        with rows[0][0].device:
            totals = cupy.empty(int(np.clip(table[:, 0].max(), 1, _MAX_THREADS)), np.float32)
            floats = cupy.asarray(np.array(numbers, np.float32).ravel()) if numbers else totals
            shared = shared if isinstance(shared, cuda.ndarray) else np.float32(shared)
            return self.kernel()(cupy.asarray(table.ravel()), floats, len(rows), shared, totals)

    def kernel(self) -> "cuda.cupy.ElementwiseKernel":
        width = 1 + len(self.arrays)
        pointers = "".join(
            f"float* all_{name} = (float*)table[row * {width} + {column}];"
            for column, name in enumerate(self.arrays, 1)
        )
        numbers = "".join(
            f"const float {name} = numbers[row * {len(self.numbers)} + {column}];"
            for column, name in enumerate(self.numbers)
        )
        values = "".join(f"float& {name} = all_{name}[j];" for name in self.arrays)
        source = f"""
            float total = 0;
            for (int row = 0; row < n_rows; row++) {{
                const long long size = table[row * {width}];
                {pointers} {numbers}
                for (long long j = i; j < size; j += _ind.size()) {{ {values} {self.body}; }}
            }}
            totals = total"""
        inputs = "raw int64 table, raw float32 numbers, int32 n_rows, float32 shared"
        return cuda.elementwise(inputs, "float32 totals", source, f"many_{self.name}")


approach = Operation("approach", ("mean", "x"), (), "mean += shared * (x - mean)")
square = Operation("square", ("x",), (), "total += (x * shared) * (x * shared)")
scale = Operation("scale", ("x",), (), "x *= shared")
decay = Operation("decay", ("x", "grad"), (), "grad += shared * x")
_SCALE_AND_DECAY = "if (shared != 1 || rate) grad = shared * grad + rate * x;"
momentum_step = Operation(
    "momentum_step",
    ("x", "grad", "v"),
    ("rate", "momentum", "before", "after"),
    _SCALE_AND_DECAY + "v = momentum * v - before * grad; x += after * v",
)
adam_step = Operation(
    "adam_step",
    ("x", "grad", "m", "v"),
    ("rate", "step", "m_rate", "v_rate", "eps", "decay"),
    _SCALE_AND_DECAY
    + """m += m_rate * (grad - m);
    v += v_rate * (grad * grad - v);
    x -= step * m / (sqrt(v) + eps) + decay * x""",
)
