"""Exported libraries, used from C as their header says."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hosts import NATIVE, need, run, run_c, run_exported
from support import RUNNABLE_TARGETS, graph_of, random_inputs, tensor, weights

import nncomp
from nncomp import NncompError
from nncomp.examples import small_cnn, small_transformer
from nncomp.ir import Graph, ops, symbol


@pytest.fixture(scope="module")
def table():
    """Row i of the table is [2i, 2i + 1]."""
    data = ops.constant(np.arange(20).reshape(10, 2), "float32")
    rows = ops.Gather(data, tensor("ids", symbol("n"), dtype="int32"), 0)
    return nncomp.compile(graph_of(rows, ops.reduce(rows, "sum", [0])))


@pytest.fixture
def folder(table, tmp_path):
    (folder := tmp_path / "mes modèles").mkdir()
    assert table.export_library(folder / "libtable.so") == folder / "table.h"
    return folder


@pytest.mark.parametrize("make", [small_cnn, small_transformer])
def test_c_gives_the_bits_that_python_does_and_is_clean_under_valgrind(tmp_path, make):
    target = "cpu:x86-64-v3" if "cpu:x86-64-v3" in RUNNABLE_TARGETS else "cpu"
    artifact, inputs = nncomp.compile(make(), target), random_inputs(make(), batch=2, length=21)
    leaks = "--leak-check=full", "--errors-for-leak-kinds=all", "--show-leak-kinds=all"
    under = need("valgrind"), *leaks, "--error-exitcode=9", "--fair-sched=yes"
    output = run_exported(tmp_path, artifact, inputs, under=under)[1]
    for module in (artifact.load(), nncomp.load_module(tmp_path / "libmodel.so", verify=True)):
        np.testing.assert_array_equal(output, module(**inputs).numpy().ravel())


def test_it_needs_only_the_c_library_and_exports_only_its_own_names(folder):
    dynamic = run(folder, need("readelf"), "--dynamic", "libtable.so").decode()
    assert all(re.match(r"lib(c|m|pthread)\.|ld-", x) for x in re.findall(r"\[(.*)]", dynamic))
    names = run(folder, "nm", "-D", "--defined-only", "-j", "libtable.so").decode().split()
    assert [x for x in names if not x.startswith("table_")] == ["nncomp_context_create_3"]


def test_describing_and_running_on_pointers(folder):
    body = """
    assert(table_input_count() == 1 && table_output_count() == 2);
    assert(!table_input(1) && !table_output(-1));
    const nncomp_tensor_info *info = table_output(0);
    assert(!strcmp(info->name, "y0") && !strcmp(info->dtype, "float32") && info->rank == 2);
    assert(info->shape[0] == -1 && !strcmp(info->axes[0], "n"));
    assert(info->shape[1] == 2 && !info->axes[1]);

    table_model *model = table_create(0);
    int32_t ids[] = {3, 9, 0};
    float sums[2], rows[4];
    nncomp_tensor input = {ids, {3}}, outputs[] = {{0}, {sums, {0}}};
    assert(!table_run(model, &input, outputs));
    assert(outputs[0].shape[0] == 3 && ((float *)outputs[0].data)[3] == 19 && sums[1] == 27);
    FAILS(table_run(model, &input, outputs), "set its data to NULL");

    outputs[0] = (nncomp_tensor){rows, {2}};
    FAILS(table_run(model, &input, outputs), "y0");
    input.shape[0] = 2;
    assert(!table_run(model, &input, outputs) && rows[0] == 6 && sums[1] == 26);
    outputs[1].data = rows + 2;
    FAILS(table_run(model, &input, outputs), "output 'y1' overlaps 'y0'");
    outputs[1].data = sums, ids[1] = 12345;
    FAILS(table_run(model, &input, outputs), "12345");
    FAILS(table_run(model, &(nncomp_tensor){ids, {-1}}, outputs), "negative");
    FAILS(table_run(model, &(nncomp_tensor){NULL, {2}}, outputs), "input 'ids' is NULL");
    FAILS(table_run(model, &(nncomp_tensor){(char *)ids + 1, {2}}, outputs), "aligned");
    FAILS(table_run(NULL, &input, outputs), "NULL");
    FAILS(!table_create(-1), "negative");

    outputs[0] = (nncomp_tensor){0};
    assert(!table_run(model, &(nncomp_tensor){0}, outputs) && !outputs[0].shape[0] && !sums[1]);
    table_destroy(model), table_destroy(NULL);
    """
    run_c(folder, ["table.h"], body, "table")


def test_running_on_dlpack_tensors(folder):
    official = Path(pytest.importorskip("torch").__file__).parent / "include/ATen/dlpack.h"
    body = """
    table_model *model = table_create(1);
    int32_t ids[] = {-99, 3, 9};
    float sums[2];
    int64_t two = 2, shape[] = {1, 2}, strides[] = {77, 1};
    DLTensor input = {ids, {kDLCPU, 0}, 1, {kDLInt, 32, 1}, &two, NULL, 4}, wrong;
    DLTensor outputs[] = {{0}, {sums, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, strides, 0}};
    assert(!table_run_dlpack(model, &input, outputs) && sums[1] == 26);
    assert(outputs[0].ndim == 2 && outputs[0].shape[0] == 2 && outputs[0].dtype.code == kDLFloat);
    assert(((float *)outputs[0].data)[3] == 19);
    outputs[0].data = NULL;
    #define REFUSES(change, cause) \\
        wrong = input, wrong.change, FAILS(table_run_dlpack(model, &wrong, outputs), cause)
    REFUSES(dtype.code = kDLUInt, "must be int32");
    REFUSES(device.device_type = kDLCUDA, "host memory");
    REFUSES(ndim = 0, "rank 1, got 0");
    REFUSES(strides = &two, "compact");
    table_destroy(model);
    """
    run_c(folder, [official, "table.h"], body, "table")


def scaled(factor):
    """Large enough to need the thread pool. It gives `factor` for an input of 0."""
    return nncomp.compile(graph_of(tensor("x", 256, 256) @ weights(256, 256) + factor))


def test_two_models_share_a_program_and_a_thread_pool(tmp_path):
    scaled(2).export_library(tmp_path / "libfirst.so")
    scaled(3).export_library(tmp_path / "libsecond.so")
    body = """
    static float zeros[256 * 256];
    first_model *first = first_create(2);
    second_model *second = second_create(2);
    nncomp_tensor input = {zeros, {0}}, a = {0}, b = {0};
    assert(!first_run(first, &input, &a) && !second_run(second, &input, &b));
    printf("%g %g %d", *(float *)a.data, *(float *)b.data, threads());
    """
    printed = run_c(tmp_path, ["first.h", "second.h"], body, "first", "second")
    assert printed.decode() == f"2 3 {min(len(os.sched_getaffinity(0)), 2)}"


def test_threads_with_small_stacks_share_a_model(tmp_path):
    x = tensor("x", 256, 256)
    nncomp.compile(graph_of(x @ weights(256, 256) * 0 + x)).export_library(tmp_path / "libmodel.so")
    (tmp_path / "serve.h").write_text("""
    #include <pthread.h>
    model_model *model;
    void *serve(void *request) {
        for (int run = 0; run < 200; run++) {
            nncomp_tensor output = {0};
            assert(!model_run(model, &(nncomp_tensor){request, {0}}, &output));
            assert(!memcmp(output.data, request, 256 * 256 * sizeof(float)));
        }
        return NULL;
    }""")
    body = """
    static float requests[3][256 * 256];
    pthread_t all[3];
    pthread_attr_t small;
    pthread_attr_init(&small), pthread_attr_setstacksize(&small, 128 << 10);
    model = model_create(0);
    for (int i = 0; i < 3 * 256 * 256; i++) requests[i % 3][i / 3] = i + 1;
    for (int i = 0; i < 3; i++) assert(!pthread_create(all + i, &small, serve, requests[i]));
    for (int i = 0; i < 3; i++) pthread_join(all[i], NULL);
    model_destroy(model), printf("done");
    """
    assert run_c(tmp_path, ["model.h", "serve.h"], body, "model", "pthread") == b"done"


def test_damaged_weights_are_refused(folder):
    whole, rows = (folder / "libtable.so").read_bytes(), np.float32([4, 5, 6, 7]).tobytes()
    for damaged in (np.float32([4, 5, 6, 7.5]), np.float32([4, 6, 5, 7])):
        (folder / "libtable.so").write_bytes(whole.replace(rows, damaged.tobytes()))
        run_c(folder, ["table.h"], 'FAILS(!table_create(1), "checksum");', "table")


def test_a_library_can_be_closed_and_replaced(tmp_path):
    scaled(2).export_library(tmp_path / "libmodel.so")
    scaled(3).export_library(tmp_path / "libnext.so", name="model")
    body = """
    #define CALL(name) ((__typeof__(&name))dlsym(library, #name))
    static float zeros[256 * 256];
    for (int turn = 0; turn < 2; turn++, rename("libnext.so", "libmodel.so")) {
        void *library = dlopen("./libmodel.so", RTLD_NOW);
        model_model *model = CALL(model_create)(0);
        nncomp_tensor input = {zeros, {0}}, output = {0};
        assert(!CALL(model_run)(model, &input, &output));
        printf("%g ", *(float *)output.data);
        CALL(model_destroy)(model), dlclose(library);
    }
    for (int tries = 0; threads() > 1 && tries < 100000; tries++) continue;
    printf("%d", threads());
    """
    assert run_c(tmp_path, ["model.h"], body, options=["-Wno-pedantic"]) == b"2 3 1"


def test_names_stay_text(tmp_path):
    name = 'é */ #error "%s%n\\\n??/\n\x01/*'
    x = ops.Input(name, "float32", (symbol(name), 2))
    nncomp.compile(Graph([x], {f"{name}!": -x})).export_library(tmp_path / "libtable.so")
    body = """
    printf("%s|%s|", table_input(0)->name, table_output(0)->name);
    table_model *model = table_create(1);
    float data[3];
    assert(table_run(model, &(nncomp_tensor){data, {1, 3}}, &(nncomp_tensor){0}));
    fputs(table_last_error(), stdout);
    """
    printed = run_c(tmp_path, ["table.h"], body, "table", options=["-trigraphs"]).decode()
    assert printed.startswith(f"{name}|{name}!|")
    assert "%s%n" in printed.split("|")[2]


def test_a_stripped_library_still_loads(folder):
    run(folder, need("strip"), "libtable.so")
    assert nncomp.load_module(folder / "libtable.so")([4])[0].numpy().tolist() == [[8, 9]]


def test_the_command(command):
    command("compile", "mon modèle.onnx", "-o", "my-relu.nnc")
    status, printed = command("export", "my-relu.nnc")
    assert not status and "libmy-relu.so" in printed
    assert "my_relu_create" in Path("my_relu.h").read_text()
    assert "float32[n, m]" in command("inspect", "libmy-relu.so")[1]
    assert nncomp.load_module("libmy-relu.so")([[-1, 2]]).numpy().tolist() == [[0, 2]]
    assert "compile it again" in command("export", "libmy-relu.so", "-o", "again.so")[0]


@pytest.mark.parametrize(
    ("path", "options", "cause"),
    [
        ("lib7up.so", {}, "cannot start the names"),
        ("libmodel.so", {"name": "a;b"}, "cannot start the names"),
        ("model.dll", {}, r"ends in \.so"),
        ("missing/libmodel.so", {}, "cannot save"),
        ("libmodel.so", {"architecture": "riscv64"}, NATIVE),
    ],
)
def test_refusals_leave_nothing(table, tmp_path, path, options, cause):
    with pytest.raises(NncompError, match=cause):
        table.export_library(tmp_path / path, **options)
    assert not list(tmp_path.iterdir())


def test_another_library_is_not_loaded():
    with pytest.raises(NncompError, match="nncomp did not export"):
        nncomp.load_module(shutil.which("true"))
