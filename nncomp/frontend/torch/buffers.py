"""The buffers that a module writes become states."""

from collections.abc import Hashable

import numpy as np
import torch
from torch.export import ExportedProgram

from nncomp.frontend.torch.call import dtype_name
from nncomp.frontend.torch.capture import Capture
from nncomp.ir import ops
from nncomp.runtime.dtypes import numpy_dtype
from nncomp.runtime.errors import ModelError


def buffer_keys(capture: Capture) -> dict[str, Hashable]:
    """What tells each buffer from those of other models: its memory, or in a file, its name."""
    program = capture.program
    if capture.is_from_file:
        return {name: name for name in program.graph_signature.buffers}
    tensors = {**program.state_dict, **program.constants}
    if capture.module is not None:  # the program has copies
        tensors |= capture.module.named_buffers(remove_duplicate=False)
    found = ((name, tensors[name]) for name in program.graph_signature.buffers)
    return {name: (x.data_ptr(), x.shape, x.stride(), x.dtype) for name, x in found if x.numel()}


def take_writes(program: ExportedProgram) -> list[str]:
    """The buffers whose new values now lead the outputs. An artifact leaves its inputs alone."""
    changed = [spec for spec in program.graph_signature.output_specs if spec.target]
    for spec in changed:
        is_buffer = spec.target in program.graph_signature.buffers
        if spec.kind.name != "USER_INPUT_MUTATION" and not is_buffer:
            raise ModelError(
                f"the model changes {spec.target!r} in place; make it a buffer, with "
                "register_buffer, and it becomes a state"
            )
    output = program.graph.output_node()
    kept = [at for at, spec in enumerate(changed) if spec.kind.name != "USER_INPUT_MUTATION"]
    output.args = ((*(output.args[0][at] for at in kept), *output.args[0][len(changed) :]),)
    return [changed[at].target for at in kept]


def state_of(tensor: torch.Tensor, label: str, is_written: bool) -> ops.State:
    if tensor.is_complex():
        raise ModelError(f"buffer {label!r} is complex and changes; keep torch.view_as_real of it")
    dtype, shape = dtype_name(tensor.dtype), tuple(tensor.shape)
    raw = tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    initial = np.array(raw).view(numpy_dtype(dtype)).reshape(shape) if raw.any() else None
    return ops.State(label, dtype, shape, f"{label} (next)" if is_written else "", initial)
