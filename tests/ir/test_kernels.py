"""What names a kernel, and what its verifier refuses."""

import dataclasses
import math

import pytest

from nncomp import NncompError
from nncomp.ir import dims, symbol
from nncomp.ir.kernel import statements
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Buffer, literal
from nncomp.ir.kernel.kernel import Access, Kernel
from nncomp.ir.kernel.verifier import verify_kernel
from nncomp.targets import resolve_target

CPU, GPU = resolve_target("cpu:x86-64-v3"), resolve_target("cuda:sm_90")
X, Y = Buffer("x", "float32"), Buffer("y", "float32")


def kernel_of(body, size=8, target=CPU):
    builder = KernelBuilder(target)
    with builder.blocks([size], 32) if target.is_gpu else builder.parallel([size], 0):
        body(builder)
    return Kernel([X, Y], [Access.READ, Access.WRITE], builder.phases)


def scaling(factor=2.0, offset=0, size=8):
    return kernel_of(lambda k: k.write(Y, offset, k.read(X, 0) * factor), size)


def test_a_name_follows_from_content_alone():
    n, m = symbol("n"), symbol("m")
    assert scaling().name == scaling().name
    assert scaling(size=n).name == scaling(size=symbol("a model's own")).name
    different = [
        *(scaling(factor) for factor in (2.0, 2.0000001, 0.0, -0.0, math.nan, -math.nan)),
        *(scaling(size=size) for size in (9, n, symbol("n", 1), n + 1, n // 2)),
        *(scaling(offset=offset, size=n) for offset in (n, m, 1)),
        dataclasses.replace(scaling(), access=[Access.READ, Access.READ | Access.WRITE]),
    ]
    assert len({kernel.name for kernel in different}) == len(different)


def test_it_lists_the_symbols_that_it_uses():
    n, m = symbol("n"), symbol("m")
    assert scaling().symbols == []
    assert scaling(offset=m // 2, size=n).symbols == dims.symbols(n, m)


def after_its_loop(use):
    def body(kernel):
        with kernel.loop(4) as counter:
            made = counter, kernel.let(kernel.read(X, counter)), kernel.allocate(1)
        use(kernel, *made)

    return body


FAULTS = {
    "writes to x, which it may only read": lambda k: k.write(X, 0, literal(1)),
    "uses t. outside": after_its_loop(lambda k, _, value, __: k.write(Y, 0, value + 1)),
    "uses i. outside": after_its_loop(lambda k, counter, *_: k.write(Y, counter, literal(1))),
    "uses local. outside": after_its_loop(lambda k, _, __, local: k.let(k.read(local, 0))),
    "which is constant": lambda k: k.assign(k.let(k.read(X, 0)), literal(1)),
    "1,048,580 bytes on the stack": lambda k: [k.allocate(size) for size in (1 << 18, 1)],
    "uses Synchronize, which the CPU": lambda k: k.barrier(),
    "gives them no shapes": lambda k: k.append(statements.MatrixInstruction("clear", (0,))),
}


@pytest.mark.parametrize("message", FAULTS)
def test_the_verifier_refuses(message):
    with pytest.raises(NncompError, match=message):
        verify_kernel(kernel_of(FAULTS[message]), CPU)


def test_each_target_refuses_what_is_the_others():
    verify_kernel(on_gpu := kernel_of(lambda k: k.barrier(), target=GPU), GPU)
    verify_kernel(scaling(), CPU)
    prefetching = kernel_of(lambda k: k.append(statements.Prefetch(X, 0)), target=GPU)
    for kernel, target in ((on_gpu, CPU), (scaling(), GPU), (prefetching, GPU)):
        with pytest.raises(NncompError, match="back end does not have"):
            verify_kernel(kernel, target)
