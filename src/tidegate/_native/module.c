#include "core.h"

/* Takes the Python classes that the extension makes instances of, and the names of its headers. */
static PyObject *register_classes(PyObject *module, PyObject *args)
{
    ModuleState *state = PyModule_GetState(module);
    PyObject *call, *result, *base, *header_names;
    if (!PyArg_ParseTuple(args, "OOO!O!", &call, &result, &PyType_Type, &base, &PyTuple_Type, &header_names))
        return NULL;
    PyObject *decision = PyType_FromModuleAndSpec(module, &decision_spec, base);
    if (!decision)
        return NULL;
    Py_XSETREF(state->decision_type, (PyTypeObject *)decision);
    Py_XSETREF(state->call_type, Py_NewRef(call));
    Py_XSETREF(state->result_type, Py_NewRef(result));
    Py_XSETREF(state->header_names, Py_NewRef(header_names));
    Py_RETURN_NONE;
}

static bool add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type)
{
    *type = (PyTypeObject *)PyType_FromModuleAndSpec(module, spec, NULL);
    return *type && PyModule_AddType(module, *type) == 0;
}

static int module_exec(PyObject *module)
{
    ModuleState *state = PyModule_GetState(module);
    bool done = (state->empty_key = PyUnicode_InternFromString("")) &&
                (state->unit_cost = PyLong_FromLong(1)) &&
                (state->now_name = PyUnicode_InternFromString("micros")) &&
                (state->limiter_name = PyUnicode_InternFromString("_name")) &&
                (state->observer_name = PyUnicode_InternFromString("_observer")) &&
                (state->summaries_name = PyUnicode_InternFromString("_summaries")) &&
                add_type(module, &table_spec, &state->table_type) &&
                add_type(module, &fast_path_spec, &state->fast_path_type) &&
                add_type(module, &stock_spec, &state->stock_type) &&
                add_type(module, &summary_spec, &state->summary_type) &&
                add_type(module, &limiter_base_spec, &state->limiter_base_type);
#ifdef __linux__
    PyObject *layout = done ? shm_layout() : NULL;
    done = layout && PyModule_AddObjectRef(module, "SHM_LAYOUT", layout) == 0;
    Py_XDECREF(layout);
#endif
    return done ? 0 : -1;
}

#define REFERENCES (sizeof(ModuleState) / sizeof(PyObject *))

static int module_traverse(PyObject *module, visitproc visit, void *arg)
{
    PyObject **references = PyModule_GetState(module);
    for (size_t i = 0; i < REFERENCES; i++)
        Py_VISIT(references[i]);
    return 0;
}

/* There is no m_clear: a finalizer may use a limiter for as long as the module exists. */
static void module_free(void *module)
{
    PyObject **references = PyModule_GetState(module);
    for (size_t i = 0; i < REFERENCES; i++)
        Py_CLEAR(references[i]);
}

static PyMethodDef functions[] = {
    {"register", register_classes, METH_VARARGS, NULL},
    {"accelerate", accelerate, METH_VARARGS, NULL},
    {"count", METHOD(count_decision), METH_FASTCALL, NULL},
    {"monotonic", monotonic, METH_NOARGS, NULL},
    {"stock_table", stock_table, METH_VARARGS, NULL},
    {"memory_table", memory_table, METH_VARARGS, NULL},
#ifdef __linux__
    {"shm_table", shm_table, METH_VARARGS, NULL},
#endif
    {0},
};

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, module_exec},
#ifdef Py_mod_multiple_interpreters
    {Py_mod_multiple_interpreters, Py_MOD_PER_INTERPRETER_GIL_SUPPORTED},
#endif
#ifdef Py_mod_gil
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT,  .m_name = "tidegate._native.extension", .m_size = sizeof(ModuleState),
    .m_methods = functions, .m_slots = slots,                       .m_traverse = module_traverse,
    .m_free = module_free,
};

PyMODINIT_FUNC PyInit_extension(void) { return PyModuleDef_Init(&module_definition); }
