"""Kernels whose launchers load side by side each get their own."""

import torch
from triton.runtime import build

from compiled_lora.ops.kernels import gpu

LAUNCHER = """
#include <Python.h>
static PyObject *launch(PyObject *self, PyObject *none) { return PyLong_FromLong(%d); }
static PyMethodDef methods[] = {{"launch", launch, METH_NOARGS}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "a_launcher", NULL, -1, methods};
PyMODINIT_FUNC PyInit_a_launcher(void) { return PyModule_Create(&module); }
"""


def test_a_launcher_is_not_replaced_by_the_next_of_its_name(tmp_path, monkeypatch):
    gpu.load([], torch.device("cpu"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    numbers = [1, 2, 1, 2]
    loaded = [build.compile_module_from_src(LAUNCHER % n, "a_launcher") for n in numbers]
    assert [module.launch() for module in loaded] == numbers
