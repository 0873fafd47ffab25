"""The bodies of ONNX functions, fitted to one call."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from nncomp.ir.value import Value
from nncomp.runtime.dtypes import numpy_dtype
from nncomp.runtime.errors import ModelError


def _copy(node: onnx.NodeProto) -> onnx.NodeProto:
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    return copy


def without_inputs(node: onnx.NodeProto, absent: set[str]) -> onnx.NodeProto:
    """The node, leaving empty the optional inputs that the function's caller left empty."""
    if absent.isdisjoint(node.input):
        return node
    copy = _copy(node)
    copy.input[:] = ["" if name in absent else name for name in node.input]
    return copy


def with_attributes(
    node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]
) -> onnx.NodeProto:
    """The node, with the caller's attributes in place of references to them."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    copy = _copy(node)
    del copy.attribute[:]
    for attribute in node.attribute:
        reference = attribute.ref_attr_name
        if source := given.get(reference) if reference else attribute:
            copy.attribute.append(source)
            copy.attribute[-1].name = attribute.name
    return copy


def standard_body(
    node: onnx.NodeProto, inputs: Sequence[Value | None], opset: int
) -> onnx.FunctionProto:
    """The standard's own definition of an op in terms of others."""
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    types = [
        onnx.helper.make_tensor_type_proto(
            onnx.helper.np_dtype_to_tensor_dtype(numpy_dtype(x.dtype)),
            [size if isinstance(size, int) else None for size in x.shape],
        )
        if x
        else onnx.TypeProto()
        for x in inputs
    ]
    if schema.has_context_dependent_function:
        version = min(schema.context_dependent_function_opset_versions)
        body = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [entry.SerializeToString() for entry in types]
        )
    elif schema.has_function:
        body = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    else:
        body = b""
    if not body:
        raise ModelError("this op, or this use of it, is not supported")
    function = onnx.FunctionProto.FromString(body)
    defaults = (entry.default_value for entry in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function
