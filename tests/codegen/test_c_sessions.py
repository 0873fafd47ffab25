"""Functions and sessions of an exported library, from C and under valgrind."""

import numpy as np
import pytest
from hosts import PRELUDE, build, need, run
from streaming import CACHE, causal_convolution, lstm
from support import RUNNABLE_TARGETS, assert_close, onnx_model, onnxruntime_outputs, tensor

import nncomp
from nncomp.ir import Graph, ops

TARGET = "cpu:x86-64-v3" if "cpu:x86-64-v3" in RUNNABLE_TARGETS else "cpu"


def run_checked(folder, artifact, body):
    artifact.export_library(folder / "libtable.so")
    (folder / "main.c").write_text(f'{PRELUDE}#include "table.h"\nint main(void) {{ {body} }}')
    checks = "--leak-check=full", "--errors-for-leak-kinds=all", "--error-exitcode=9"
    return run(folder, need("valgrind"), *checks, build(folder, "main.c", "table"))


@pytest.mark.parametrize("streaming", [lstm, causal_convolution])
def test_chunks_give_the_result_of_the_whole_signal(streaming, tmp_path):
    model, state, signal, axis, zeros = streaming()
    expected = onnxruntime_outputs(model, {"x": signal, **zeros})["y"]
    chunks = np.split(signal, 4, axis)
    np.stack(chunks).tofile(tmp_path / "chunks.bin")
    body = f"""
    table_model *model = table_create(1);
    table_session *session = table_session_create(model);
    FILE *file = fopen("chunks.bin", "rb");
    float x[{chunks[0].size}];
    while (fread(x, sizeof x, 1, file)) {{
        nncomp_tensor input = {{x, {{{str(chunks[0].shape)[1:-1]}}}}}, output = {{0}};
        assert(!table_session_run(session, NULL, &input, &output));
        fwrite(output.data, sizeof(float), {expected.size // 4}, stdout);
    }}
    fclose(file), table_session_destroy(session), table_destroy(model);"""
    output = run_checked(tmp_path, nncomp.compile(model, TARGET, state=state), body)
    parts = np.frombuffer(output, "float32").reshape(4, *np.split(expected, 4, axis)[0].shape)
    assert_close(np.concatenate(parts, axis), expected)


def test_functions_states_and_mistakes(tmp_path):
    x, total = tensor("x", 2), ops.State("total", "float32", (2,), "next", np.float32([10, 20]))
    models = {
        "append": onnx_model(CACHE),
        "add": Graph([x, total], {"next": total + x}),
        "negate": Graph([x], {"y": -x}),
    }
    options = {"metadata": {"k": 'é"*/'}, "attachments": {"a.bin": b"\0\1\2"}}
    body = r"""
    assert(table_function_count() == 3 && !table_function(3) && !table_input_count());
    assert(!strcmp(table_function(2)->name, "negate") && table_function(2)->outputs->shape[0] == 2);
    assert(table_state_count() == 2 && !strcmp(table_state(0)->name, "past") && !table_state(2));
    size_t size;
    assert(!strcmp(table_metadata("k"), "é\"*/") && !table_metadata("other"));
    assert(!memcmp(table_attachment("a.bin", &size), "\0\1\2", 3) && size == 3);

    table_model *model = table_create(1);
    float x[16], held[24] = {0};
    for (int i = 0; i < 16; i++) x[i] = i;
    nncomp_tensor pair = {x, {2}}, two = {x, {1, 2, 2, 4}}, one = {x, {1, 2, 1, 4}};
    nncomp_tensor y = {0}, z = {0};
    assert(!table_call(model, "negate", &pair, &z));
    FAILS(table_run(model, &pair, &y), "no 'main'");
    FAILS(table_call(model, "neg", &pair, &y), "no function 'neg'");
    FAILS(table_call(model, "add", &pair, NULL), "table_session_run");

    table_session *first = table_session_create(model), *fresh = table_session_copy(first);
    assert(!table_session_run(first, "append", &two, &y));
    assert(!table_session_run(first, "add", &pair, NULL));
    table_session *second = table_session_copy(first);
    y.data = NULL;
    assert(!table_session_run(second, "append", &one, &y) && ((float *)y.data)[4] == 12);
    nncomp_tensor state = {0}, wrong = {x, {2, 2, 1, 4}}, total = {held, {0}};
    y.data = NULL;
    FAILS(table_session_run(second, "append", &wrong, &y), "axis 0 of state 'past' must be b = 2");
    FAILS(table_session_set_state(second, "pst", &one), "no state 'pst'");
    wrong.shape[1] = 1;
    FAILS(table_session_set_state(second, "past", &wrong), "must have size 2 on axis 1, got 1");
    FAILS(table_session_get_state(second, "past", &two), "has size 3 on axis 2, not 2");
    assert(!table_session_get_state(second, "past", &state) && state.shape[2] == 3);
    state.data = held;
    assert(!table_session_get_state(second, "past", &state));
    assert(held[7] == 7 && held[9] == 1 && held[12] == 8 && held[23] == 7);
    assert(!table_session_set_state(fresh, "past", &state));
    assert(!table_session_run(fresh, "append", &one, &y) && ((float *)y.data)[7] == 15);

    assert(!table_session_get_state(second, "total", &total) && held[1] == 21);
    assert(!table_session_reset(second) && !table_session_get_state(second, "total", &total));
    assert(held[1] == 20 && ((float *)z.data)[1] == -1);
    table_session_destroy(first), table_session_destroy(second), table_session_destroy(fresh);
    table_destroy(model);"""
    run_checked(
        tmp_path, nncomp.compile(models, TARGET, state={"past": "present"}, **options), body
    )
