/* The Decision of the fast path. It subclasses the one in _core/decision.py, and repeats only its busiest getters. */
#include "core.h"

static int is_allowed(PyObject *self)
{
    int64_t refused = 0;
    for (Py_ssize_t i = 0; i < Py_SIZE(self); i++)
        refused |= ((Decision *)self)->rows[i].wait;
    return !refused;
}

static PyObject *get_allowed(PyObject *self, void *Py_UNUSED(closure)) { return PyBool_FromLong(is_allowed(self)); }

static PyObject *get_remaining(PyObject *self, void *Py_UNUSED(closure))
{
    int64_t remaining = MAX_COUNT;
    for (Py_ssize_t i = 0; i < Py_SIZE(self); i++)
        remaining = least(remaining, ((Decision *)self)->rows[i].remaining);
    return PyLong_FromLongLong(remaining);
}

static PyObject *get_longest(PyObject *self, void *offset)
{
    int64_t longest = 0;
    for (Py_ssize_t i = 0; i < Py_SIZE(self); i++)
        longest = most(longest, *(int64_t *)((char *)&((Decision *)self)->rows[i] + (size_t)offset));
    return PyFloat_FromDouble(longest < NEVER ? (double)longest / 1e6 : HUGE_VAL);
}

static PyObject *get_delay(PyObject *self, void *offset)
{
    return is_allowed(self) ? get_longest(self, offset) : PyFloat_FromDouble(0);
}

static PyObject *get_degraded(PyObject *self, void *Py_UNUSED(closure))
{
    bool degraded = false;
    for (Py_ssize_t i = 0; i < Py_SIZE(self); i++)
        degraded |= ((Decision *)self)->rows[i].degraded;
    return PyBool_FromLong(degraded);
}

static PyObject *digits(int64_t number, bool as_text)
{
    char text[20], *first = text + sizeof text;
    do
        *--first = (char)('0' + number % 10);
    while (number /= 10);
    return (as_text ? PyUnicode_FromStringAndSize : PyBytes_FromStringAndSize)(first, text + sizeof text - first);
}

/* Whether any of the first `count` headers has that name, in any case. */
static bool has_header(PyObject *headers, Py_ssize_t count, const char *wanted)
{
    bool found = false;
    for (Py_ssize_t i = 0; i < count && !found && !PyErr_Occurred(); i++) {
        PyObject *name = PySequence_GetItem(PyList_GET_ITEM(headers, i), 0);
        const char *text = !name                     ? NULL
                           : PyUnicode_Check(name)   ? PyUnicode_AsUTF8(name)
                           : PyByteArray_Check(name) ? PyByteArray_AsString(name)
                                                     : PyBytes_AsString(name);
        found = text && !PyOS_stricmp(text, wanted);
        Py_XDECREF(name);
    }
    return found;
}

static PyObject *add_x_ratelimit(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "expected headers, and whether they are text");
    PyObject *headers = PySequence_List(args[0]), *names = ((Decision *)self)->path->module->header_names;
    if (!headers || !Py_SIZE(self))
        return headers;
    const Row *rows = ((Decision *)self)->rows, *binding = rows;
    for (const Row *row = rows + 1; row < rows + Py_SIZE(self); row++)
        if (row->wait > binding->wait || (row->wait == binding->wait && row->remaining < binding->remaining))
            binding = row;
    int64_t wait = binding->wait ? binding->wait : binding->reset;
    const int64_t numbers[] = {binding->limit->capacity, binding->remaining, (wait + 999999) / 1000000};
    bool as_text = args[1] == Py_True;
    Py_ssize_t own = PyList_GET_SIZE(headers);
    for (Py_ssize_t i = 0; headers && i < (wait < NEVER ? 3 : 2); i++) {
        if (has_header(headers, own, PyBytes_AS_STRING(PyTuple_GET_ITEM(names, i))))
            continue;
        PyObject *value = PyErr_Occurred() ? NULL : digits(numbers[i], as_text);
        PyObject *header = value ? PyTuple_Pack(2, PyTuple_GET_ITEM(names, i + 3 * as_text), value) : NULL;
        if (!header || PyList_Append(headers, header))
            Py_CLEAR(headers);
        Py_XDECREF(value);
        Py_XDECREF(header);
    }
    return headers;
}

static PyObject *get_owner(PyObject *self, void *Py_UNUSED(closure))
{
    return Py_NewRef(((Decision *)self)->path->owner);
}

static PyObject *get_results(PyObject *self, void *Py_UNUSED(closure))
{
    return results_of(((Decision *)self)->path->module, ((Decision *)self)->rows, Py_SIZE(self));
}

static PyObject *get_calls(PyObject *self, void *Py_UNUSED(closure))
{
    const FastPath *path = ((Decision *)self)->path;
    PyObject *calls = PyList_New(Py_SIZE(self));
    for (Py_ssize_t i = 0; calls && i < Py_SIZE(self); i++) {
        const Row *row = &((Decision *)self)->rows[i];
        PyObject *limit = PyTuple_GET_ITEM(path->owner, row->limit - path->limits);
        PyObject *call = PyObject_CallFunction(path->module->call_type, "OOL", limit, row->key, (long long)row->cost);
        if (call)
            PyList_SET_ITEM(calls, i, call);
        else
            Py_CLEAR(calls);
    }
    return calls;
}

static void decision_dealloc(PyObject *self)
{
    Decision *decision = (Decision *)self;
    PyTypeObject *type = Py_TYPE(self);
    for (Py_ssize_t i = 0; i < Py_SIZE(self); i++)
        Py_DECREF((PyObject *)decision->rows[i].key);
    Py_XDECREF(decision->reservation);
    FastPath *path = decision->path;
#ifndef Py_GIL_DISABLED
    if (!path->spare)
        path->spare = self;
    else
#endif
        PyObject_Free(self);
    Py_DECREF(path);
    Py_DECREF(type);
}

/* A decision is in no cycle. Having this slot keeps the type from inheriting the cost of the collector. */
static int decision_traverse(PyObject *Py_UNUSED(self), visitproc Py_UNUSED(visit), void *Py_UNUSED(arg))
{
    return 0;
}

static PyGetSetDef getters[] = {
    {"allowed", get_allowed, NULL, NULL, NULL},
    {"remaining", get_remaining, NULL, NULL, NULL},
    {"retry_after", get_longest, NULL, NULL, (void *)offsetof(Row, wait)},
    {"reset_after", get_longest, NULL, NULL, (void *)offsetof(Row, reset)},
    {"delay", get_delay, NULL, NULL, (void *)offsetof(Row, delay)},
    {"degraded", get_degraded, NULL, NULL, NULL},
    {"_owner", get_owner, NULL, NULL, NULL},
    {"_results", get_results, NULL, NULL, NULL},
    {"_calls", get_calls, NULL, NULL, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"_flags", T_INT, offsetof(Decision, flags), READONLY, NULL},
    {"_reservation", T_OBJECT, offsetof(Decision, reservation), 0, NULL},
    {0},
};

static PyMethodDef methods[] = {{"_add_x_ratelimit", METHOD(add_x_ratelimit), METH_FASTCALL, NULL}, {0}};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, decision_dealloc}, {Py_tp_traverse, decision_traverse}, {Py_tp_free, PyObject_Free},
    {Py_nb_bool, is_allowed},          {Py_tp_getset, getters},             {Py_tp_members, members},
    {Py_tp_methods, methods},          {0, NULL},
};

PyType_Spec decision_spec = {"tidegate.Decision", sizeof(Decision), sizeof(Row),
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
