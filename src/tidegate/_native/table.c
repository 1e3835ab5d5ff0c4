/* The Python face of a table: any operation, on calls that Python has already checked. */
#include "core.h"

/* Its state starts as zeros. */
Table *table_new(PyObject *module, size_t state_size, Id seed, size_t packed_below, PyObject *warn)
{
    Table *table = (Table *)PyType_GenericAlloc(((ModuleState *)PyModule_GetState(module))->table_type, 0);
    if (!table || !(table->state = PyMem_RawCalloc(1, state_size))) {
        Py_XDECREF(table);
        return (Table *)PyErr_NoMemory();
    }
    table->seed = seed;
    table->packed_below = packed_below;
    table->warn = Py_NewRef(warn);
    return table;
}

/* It runs Python code, so the visit must be over and hold no lock. */
void table_warn(Table *table, unsigned shortages)
{
    for (unsigned kind = SHORT_OF_CELLS; kind <= SHORT_OF_ENTRIES && table->warn != Py_None; kind *= 2) {
        if (!(shortages & kind & ~table->warned) || atomic_fetch_or(&table->warned, kind) & kind)
            continue;
        PyObject *result = PyObject_CallFunction(table->warn, "I", kind);
        if (!result) /* The charge is made, so its caller must get the decision. */
            PyErr_WriteUnraisable(table->warn);
        Py_XDECREF(result);
    }
}

static void table_dealloc(PyObject *self)
{
    Table *table = (Table *)self;
    if (table->close)
        table->close(table);
    PyMem_RawFree(table->state);
    Py_XDECREF(table->warn);
    PyTypeObject *type = Py_TYPE(self);
    type->tp_free(self);
    Py_DECREF(type);
}

bool read_limit(const Table *table, PyObject *source, Limit *limit)
{
    long long period, amount, capacity, leaky_burst, slots, span, phase;
    PyObject *shape = PyObject_GetAttrString(source, "shape");
    PyObject *scope = shape ? PyObject_GetAttrString(source, "scope") : NULL;
    PyObject *calendar = scope ? PyObject_GetAttrString(source, "calendar") : NULL;
    PyObject *leased = calendar ? PyObject_GetAttrString(source, "leased") : NULL;
    char *text, *edges;
    Py_ssize_t size, edges_size;
    int kernel, from_first;
    bool valid = leased && PyBytes_AsStringAndSize(scope, &text, &size) == 0 &&
                 PyBytes_AsStringAndSize(calendar, &edges, &edges_size) == 0 &&
                 PyArg_ParseTuple(shape, "iLLLLLLLp", &kernel, &period, &amount, &capacity, &leaky_burst, &slots, &span,
                                  &phase, &from_first);
    if (valid) {
        /* Under another seed than keys, or a key that spells a scope would cancel it out. */
        Id id = sip_hash((Id){~table->seed.low, table->seed.high}, (const uint8_t *)text, (size_t)size);
        *limit = (Limit){id, period, amount, capacity, leaky_burst, slots, span, phase, (void *)edges, edges_size / 8,
                         kernel, .leased = leased == Py_True, .from_first = from_first};
    }
    Py_XDECREF(shape);
    Py_XDECREF(scope);
    Py_XDECREF(calendar);
    Py_XDECREF(leased);
    return valid;
}

/* It takes over the reference to `value`, which is NULL after an error. */
static bool read_number(PyObject *value, int64_t *number)
{
    *number = value ? PyLong_AsLongLong(value) : -1;
    Py_XDECREF(value);
    return *number != -1 || !PyErr_Occurred();
}

/* `number` may be NULL. */
bool read_manual_clock(const ModuleState *module, PyObject *clock, int64_t *now, uint32_t *number)
{
    int64_t wide;
    if (number) {
        if (!read_number(PyObject_GetAttrString(clock, "number"), &wide))
            return false;
        *number = (uint32_t)wide;
    }
    return read_number(PyObject_GetAttr(clock, module->now_name), now);
}

PyObject *results_of(const ModuleState *module, const Row *rows, Py_ssize_t count)
{
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list && i < count; i++) {
        const Row *row = &rows[i];
        PyObject *result = PyObject_CallFunction(
            module->result_type, "LLLLLLLLOOO", (long long)row->remaining, (long long)row->wait, (long long)row->reset,
            (long long)row->delay, (long long)row->blocked_for, (long long)row->stamp, (long long)row->generation,
            (long long)row->used, row->degraded ? Py_True : Py_False, Py_False,
            row->wait && row->degraded && row->merged ? Py_True : Py_False);
        if (result)
            PyList_SET_ITEM(list, i, result);
        else
            Py_CLEAR(list);
    }
    return list;
}

static bool read_field(PyObject *source, const char *name, int64_t *number)
{
    return read_number(PyObject_GetAttrString(source, name), number);
}

static bool read_call(const Table *table, PyObject *call, Limit *limit, Row *row)
{
    *row = (Row){.limit = limit};
    PyObject *source = PyObject_GetAttrString(call, "limit");
    PyObject *key = source ? PyObject_GetAttrString(call, "key") : NULL;
    PyObject *receipt = key ? PyObject_GetAttrString(call, "receipt") : NULL;
    bool valid = receipt && read_limit(table, source, limit) && hash_key(table, key, &row->id) &&
                 read_field(call, "cost", &row->cost) && read_field(call, "overdraft", &row->overdraft) &&
                 read_field(call, "max_delay", &row->max_delay) && read_field(call, "duration", &row->duration) &&
                 read_field(receipt, "stamp", &row->stamp) && read_field(receipt, "generation", &row->generation);
    if (valid)
        row->id = mix_ids(row->id, limit->id);
    Py_XDECREF(source);
    Py_XDECREF(key);
    Py_XDECREF(receipt);
    return valid;
}

static PyObject *table_visit(PyObject *self, PyObject *args)
{
    Table *table = (Table *)self;
    const ModuleState *module = PyType_GetModuleState(Py_TYPE(self));
    PyObject *given, *clock;
    int operation;
    double timeout = 0;
    if (!PyArg_ParseTuple(args, "iOO|d", &operation, &given, &clock, &timeout))
        return NULL;
    PyObject *calls = PySequence_Tuple(given);
    if (!calls)
        return NULL;

    Limit limits[MAX_LIMITS];
    Row rows[MAX_LIMITS];
    Visit visit = {.rows = rows};
    bool valid = PyTuple_GET_SIZE(calls) <= MAX_LIMITS;
    if (!valid)
        PyErr_SetString(PyExc_ValueError, "too many limits in one call");
    for (; valid && visit.count < PyTuple_GET_SIZE(calls); visit.count++)
        valid = read_call(table, PyTuple_GET_ITEM(calls, visit.count), &limits[visit.count], &rows[visit.count]);
    valid = valid && (clock == Py_None || read_manual_clock(module, clock, &visit.now, &visit.clock));
    if (valid && !(valid = table->visit(table, &visit, operation, timeout)))
        PyErr_SetString(PyExc_TimeoutError, "a lock was not free in time");
    Py_DECREF(calls);
    return valid ? results_of(module, rows, visit.count) : NULL;
}

static PyObject *table_occupancy(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const Table *table = (Table *)self;
    return table->occupancy ? table->occupancy(table) : PyErr_Format(PyExc_TypeError, "the table is not shared");
}

static int table_get_buffer(PyObject *self, Py_buffer *view, int flags)
{
    int64_t *mark = ((Table *)self)->change_mark;
    return PyBuffer_FillInfo(view, self, mark, mark ? sizeof *mark : 0, false, flags);
}

static PyMethodDef methods[] = {
    {"visit", table_visit, METH_VARARGS, NULL}, {"occupancy", table_occupancy, METH_NOARGS, NULL}, {0}};
static PyType_Slot slots[] = {
    {Py_tp_dealloc, table_dealloc}, {Py_tp_methods, methods}, {Py_bf_getbuffer, table_get_buffer}, {0, NULL}};

PyType_Spec table_spec = {"tidegate._native.extension.CellTable", sizeof(Table), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_IMMUTABLETYPE, slots};
