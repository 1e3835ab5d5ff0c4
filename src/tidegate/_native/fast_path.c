/* The fast path: `hit` and `peek` with no Python frame.
 *
 * It takes only arguments that are plainly valid, and never waits for a lock. All else goes to the
 * Python methods, before any state has changed. */
#include "core.h"

#define OBSERVATION_FIELDS 6

INLINE bool read_cost(PyObject *given, int64_t *cost)
{
    int overflow;
    *cost = PyLong_CheckExact(given) ? PyLong_AsLongLongAndOverflow(given, &overflow) : -1;
    return *cost >= 0 && *cost <= MAX_COUNT;
}

INLINE Decision *decision_new(FastPath *path, int flags)
{
    Decision *decision = path->spare;
    if (decision)
        path->spare = NULL;
    else
        decision = PyObject_Malloc(sizeof(Decision) + (size_t)Py_SIZE(path) * sizeof(Row));
    if (RARELY(!decision))
        return NULL;
    PyObject_InitVar((PyVarObject *)decision, path->module->decision_type, 0);
    decision->path = (FastPath *)Py_NewRef(path);
    decision->reservation = NULL;
    decision->flags = flags;
    return decision;
}

INLINE void add_row(Decision *decision, const Limit *limit, PyObject *key, Id id, int64_t cost)
{
    Row *row = &decision->rows[decision->ob_base.ob_size++];
    row->limit = limit;
    row->key = Py_NewRef(key);
    row->id = mix_ids(id, limit->id);
    row->cost = cost;
    row->overdraft = 0;
    row->max_delay = NEVER;
    row->cell = NULL;
}

/* A new reference to the dict's value for this limit, or NULL. */
static PyObject *named(const FastPath *path, Py_ssize_t index, PyObject *dict)
{
    PyObject *name = PyTuple_GET_ITEM(path->names, index), *value;
#if PY_VERSION_HEX < 0x030D0000
    value = Py_XNewRef(PyDict_GetItemWithError(dict, name));
#else
    PyDict_GetItemRef(dict, name, &value);
#endif
    return value;
}

INLINE bool add_key(Decision *decision, const Limit *limit, PyObject *key, int64_t cost)
{
    Id id;
    const Table *table = decision->path->table;
    if (is_plain_text(key)) {
        add_row(decision, limit, key, hash_text(table, key), cost);
        return true;
    }
    PyObject *canonical = canonical_key(key);
    bool valid = canonical && hash_key(table, canonical, &id);
    if (valid)
        add_row(decision, limit, canonical, id, cost);
    Py_XDECREF(canonical);
    return valid;
}

/* Any kind of key, and dicts of keys or costs. `costs` is NULL if it was not given. */
static bool add_rows(Decision *decision, PyObject *keys, PyObject *costs)
{
    const FastPath *path = decision->path;
    bool keys_by_name = PyDict_CheckExact(keys), costs_by_name = costs && PyDict_CheckExact(costs);
    Py_ssize_t costs_found = 0;
    int64_t common = 1;
    if (costs_by_name)
        decision->flags |= COST_BY_NAME;
    else if (costs && !read_cost(costs, &common))
        return false;
    if (keys_by_name && PyDict_GET_SIZE(keys) != Py_SIZE(path))
        return false;

    for (Py_ssize_t i = 0; i < Py_SIZE(path); i++) {
        int64_t cost = common;
        PyObject *given = costs_by_name ? named(path, i, costs) : NULL;
        bool valid = !given || read_cost(given, &cost);
        costs_found += given != NULL;
        Py_XDECREF(given);
        valid = valid && !(costs_by_name && PyErr_Occurred());
        PyObject *key = !valid ? NULL : keys_by_name ? named(path, i, keys) : Py_NewRef(keys);
        valid = key && ((keys_by_name && key == Py_None) || add_key(decision, &path->limits[i], key, cost));
        Py_XDECREF(key);
        if (!valid)
            return false;
    }
    return !costs_by_name || costs_found == PyDict_Size(costs);
}

INLINE bool may_be_blocked(const FastPath *path, const Decision *decision)
{
    if (RARELY(*path->store_mark != *path->seen_mark))
        return true;
    if (RARELY(PyDict_GET_SIZE(path->blocked_keys)))
        for (const Row *row = decision->rows; row < decision->rows + Py_SIZE(decision); row++)
            if ((row == decision->rows || row->key != row[-1].key) && PyDict_Contains(path->blocked_keys, row->key))
                return true;
    return false;
}

/* NULL, with no error set, if Python must take the call. */
INLINE PyObject *fast_path_decide(FastPath *path, int operation, PyObject *key, PyObject *costs)
{
    Decision *decision = decision_new(path, operation == HIT ? CHARGING : 0);
    if (RARELY(!decision))
        return NULL;
    int64_t cost = 1;
    bool valid = true;
    if (is_plain_text(key) && (!costs || read_cost(costs, &cost))) {
        Id id = hash_text(path->table, key);
        for (Py_ssize_t i = 0; i < Py_SIZE(path); i++)
            add_row(decision, &path->limits[i], key, id, cost);
    } else {
        valid = add_rows(decision, key, costs);
    }
    Visit visit = {.rows = decision->rows, .count = (int)Py_SIZE(decision), .clock = path->clock_number};
    valid = valid && !may_be_blocked(path, decision);
    if (valid && path->clock)
        valid = read_manual_clock(path->module, path->clock, &visit.now, NULL);
    if (valid && path->table->visit(path->table, &visit, operation, 0))
        return (PyObject *)decision;
    PyErr_Clear();
    Py_DECREF(decision);
    return NULL;
}

static PyObject *fast_path_decide_or_none(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 3)
        return PyErr_Format(PyExc_TypeError, "expected an operation, a key and a cost");
    int operation = PyLong_AsLong(args[0]) == HIT ? HIT : PEEK;
    PyObject *decision = fast_path_decide((FastPath *)self, operation, args[1], args[2]);
    return decision ? decision : Py_NewRef(Py_None);
}

static PyObject *fast_path_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    const ModuleState *module = PyType_GetModuleState(type);
    PyObject *table, *limits, *clock, *blocked_keys, *marks[2];
    if (!PyArg_ParseTuple(args, "O!O!OO!OO", module->table_type, &table, &PyTuple_Type, &limits, &clock, &PyDict_Type,
                          &blocked_keys, &marks[0], &marks[1]))
        return NULL;
    Py_ssize_t count = PyTuple_GET_SIZE(limits);
    if (count > MAX_LIMITS)
        return PyErr_Format(PyExc_ValueError, "too many limits");
    FastPath *path = (FastPath *)type->tp_alloc(type, count);
    if (!path)
        return NULL;
    path->module = module;
    path->table = (Table *)Py_NewRef(table);
    path->owner = Py_NewRef(limits);
    path->clock = clock == Py_None ? NULL : Py_NewRef(clock);
    path->blocked_keys = Py_NewRef(blocked_keys);
    int64_t now;
    bool valid = (path->names = PyTuple_New(count)) &&
                 (!path->clock || read_manual_clock(module, clock, &now, &path->clock_number));
    for (int i = 0; valid && i < 2; i++)
        valid = PyObject_GetBuffer(marks[i], &path->marks[i], PyBUF_SIMPLE) == 0;
    path->store_mark = path->marks[0].buf;
    path->seen_mark = path->marks[1].buf;
    for (Py_ssize_t i = 0; valid && i < count; i++) {
        PyObject *limit = PyTuple_GET_ITEM(limits, i), *name = PyObject_GetAttrString(limit, "name");
        if (name) /* Interned, a name written in a program's dict is found by its address. */
            PyUnicode_InternInPlace(&name);
        PyTuple_SET_ITEM(path->names, i, name);
        valid = name && read_limit(path->table, limit, &path->limits[i]);
        path->limits[i].index = (int)i;
    }
    if (!valid)
        Py_CLEAR(path);
    return (PyObject *)path;
}

static void fast_path_dealloc(PyObject *self)
{
    FastPath *path = (FastPath *)self;
    Py_XDECREF(path->table);
    Py_XDECREF(path->owner);
    Py_XDECREF(path->names);
    Py_XDECREF(path->clock);
    Py_XDECREF(path->blocked_keys);
    PyBuffer_Release(&path->marks[0]);
    PyBuffer_Release(&path->marks[1]);
    PyObject_Free(path->spare);
    PyTypeObject *type = Py_TYPE(self);
    type->tp_free(self);
    Py_DECREF(type);
}

static PyMethodDef fast_path_methods[] = {{"decide", METHOD(fast_path_decide_or_none), METH_FASTCALL, NULL}, {0}};
static PyType_Slot fast_path_slots[] = {
    {Py_tp_new, fast_path_new}, {Py_tp_dealloc, fast_path_dealloc}, {Py_tp_methods, fast_path_methods}, {0, NULL}};

PyType_Spec fast_path_spec = {"tidegate._native.extension.FastPath", sizeof(FastPath), sizeof(Limit),
                              Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE, fast_path_slots};

/* The base of Limiter, which holds its fast path at a known place. */
typedef struct {
    PyObject_HEAD
    PyObject *fast_path;
    PyObject *reporting_path; /* It is here instead, if hits are tracked or observed. */
} LimiterBase;

static void limiter_dealloc(PyObject *self)
{
    Py_XDECREF(((LimiterBase *)self)->fast_path);
    Py_XDECREF(((LimiterBase *)self)->reporting_path);
    PyTypeObject *type = Py_TYPE(self);
    type->tp_free(self);
    Py_DECREF(type);
}

static PyMemberDef limiter_members[] = {
    {"_fast_path", T_OBJECT_EX, offsetof(LimiterBase, fast_path), 0, NULL},
    {"_reporting_path", T_OBJECT_EX, offsetof(LimiterBase, reporting_path), 0, NULL},
    {0},
};
static PyType_Slot limiter_slots[] = {{Py_tp_dealloc, limiter_dealloc}, {Py_tp_members, limiter_members}, {0, NULL}};

PyType_Spec limiter_base_spec = {"tidegate._native.extension.LimiterBase", sizeof(LimiterBase), 0,
                                 Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_IMMUTABLETYPE, limiter_slots};

INLINE bool read_keywords(PyObject *const *values, PyObject *names, PyObject **key, PyObject **cost)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(names); i++) {
        PyObject *name = PyTuple_GET_ITEM(names, i);
        PyObject **target = !PyUnicode_CompareWithASCIIString(name, "cost")  ? cost
                            : !PyUnicode_CompareWithASCIIString(name, "key") ? key
                                                                             : NULL;
        if (!target || *target)
            return false;
        *target = values[i];
    }
    return true;
}

static PyObject *call_python(int operation, PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    PyObject *module = PyType_GetModuleByDef(Py_TYPE(self), &module_definition);
    if (!module)
        return NULL;
    PyObject *method = PyMethod_New(((ModuleState *)PyModule_GetState(module))->python_methods[operation], self);
    PyObject *result = method ? PyObject_Vectorcall(method, args, (size_t)count, names) : NULL;
    Py_XDECREF(method);
    return result;
}

INLINE bool is_native(PyObject *path) { return path && Py_TYPE(path)->tp_dealloc == fast_path_dealloc; }

static double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* Makes the Observation, whose own constructor is slow, and hands it to `notify` in _limiter/observer.py. */
static bool observe(PyObject *self, PyObject *observer, Decision *decision, double seconds, PyObject *key,
                    PyObject *cost)
{
    const ModuleState *module = decision->path->module;
    PyObject *name = PyObject_GetAttr(self, module->limiter_name);
    PyObject *latency = name ? PyFloat_FromDouble(seconds) : NULL;
    PyObject *seen = latency ? PyType_GenericAlloc(module->observation_type, 0) : NULL;
    PyObject *values[] = {name, (PyObject *)decision, latency, Py_False, key, cost};
    for (Py_ssize_t i = 0; seen && i < OBSERVATION_FIELDS; i++)
        if (PyObject_GenericSetAttr(seen, PyTuple_GET_ITEM(module->observation_fields, i), values[i]))
            Py_CLEAR(seen);
    PyObject *result = seen ? PyObject_CallFunctionObjArgs(module->notify, observer, seen, NULL) : NULL;
    Py_XDECREF(name);
    Py_XDECREF(latency);
    Py_XDECREF(seen);
    Py_XDECREF(result);
    return result != NULL;
}

/* The twin of `Backend._hit_and_report`. NULL, with no error set, if Python must take the call. */
static PyObject *hit_and_report(PyObject *self, FastPath *path, PyObject *key, PyObject *cost)
{
    const ModuleState *module = path->module;
    PyObject *observer = PyObject_GetAttr(self, module->observer_name);
    PyObject *summaries = observer ? PyObject_GetAttr(self, module->summaries_name) : NULL;
    PyObject *decision = NULL;
    if (summaries) {
        bool is_observed = observer != Py_None;
        double start = is_observed ? seconds_now() : 0;
        decision = fast_path_decide(path, HIT, key, cost);
        double latency = is_observed ? seconds_now() - start : 0;
        if (decision && summaries != Py_None && !count_rows(summaries, decision))
            Py_CLEAR(decision);
        if (decision && is_observed && !observe(self, observer, (Decision *)decision, latency, key, cost))
            Py_CLEAR(decision);
    }
    Py_XDECREF(observer);
    Py_XDECREF(summaries);
    return decision;
}

/* Apart from `limiter_call`, so that a plain hit pays nothing for it. */
COLD PyObject *call_otherwise(int operation, PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    PyObject *path = ((LimiterBase *)self)->reporting_path;
    PyObject *key = count > 0 ? args[0] : NULL, *cost = count > 1 ? args[1] : NULL;
    if (operation == HIT && is_native(path) && count <= 2 &&
        (!names || read_keywords(args + count, names, &key, &cost))) {
        const ModuleState *module = ((FastPath *)path)->module;
        PyObject *decision =
            hit_and_report(self, (FastPath *)path, key ? key : module->empty_key, cost ? cost : module->unit_cost);
        if (decision || PyErr_Occurred())
            return decision;
    }
    return call_python(operation, self, args, count, names);
}

INLINE PyObject *limiter_call(int operation, PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    FastPath *path = (FastPath *)((LimiterBase *)self)->fast_path;
    PyObject *decision = NULL;
    PyObject *key = count > 0 ? args[0] : NULL, *cost = count > 1 ? args[1] : NULL;
    if (is_native((PyObject *)path) && count <= 2 && (!names || read_keywords(args + count, names, &key, &cost)))
        decision = fast_path_decide(path, operation, key ? key : path->module->empty_key, cost);
    return RARELY(!decision) ? call_otherwise(operation, self, args, count, names) : decision;
}

static PyObject *limiter_hit(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    return limiter_call(HIT, self, args, count, names);
}

static PyObject *limiter_peek(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    return limiter_call(PEEK, self, args, count, names);
}

static PyMethodDef fast_methods[] = {
    [HIT] = {"hit", METHOD(limiter_hit), METH_FASTCALL | METH_KEYWORDS,
             "hit($self, /, key='', cost=1)\n--\n\nDecide now, and charge the cost if the call is admitted."},
    [PEEK] = {"peek", METHOD(limiter_peek), METH_FASTCALL | METH_KEYWORDS,
              "peek($self, /, key='', cost=1)\n--\n\nSay whether `hit` would be admitted. It charges nothing."},
};

/* The methods are put on Limiter itself, as the interpreter's quickest call needs the exact type. */
PyObject *accelerate(PyObject *module, PyObject *args)
{
    ModuleState *state = PyModule_GetState(module);
    PyTypeObject *limiter, *observation;
    PyObject *fields, *notify;
    if (!PyArg_ParseTuple(args, "O!O!O!O", &PyType_Type, &limiter, &PyType_Type, &observation, &PyTuple_Type, &fields,
                          &notify))
        return NULL;
    if (!PyType_IsSubtype(limiter, state->limiter_base_type) || PyTuple_GET_SIZE(fields) != OBSERVATION_FIELDS)
        return PyErr_Format(PyExc_TypeError, "expected a subclass of LimiterBase, and the fields of an observation");
    Py_XSETREF(state->observation_fields, Py_NewRef(fields));
    Py_XSETREF(state->observation_type, (PyTypeObject *)Py_NewRef(observation));
    Py_XSETREF(state->notify, Py_NewRef(notify));
    for (int operation = HIT; operation <= PEEK; operation++) {
        const char *name = fast_methods[operation].ml_name;
        PyObject *in_python = PyObject_GetAttrString((PyObject *)limiter, name);
        Py_XSETREF(state->python_methods[operation], in_python);
        PyObject *method = in_python ? PyDescr_NewMethod(limiter, &fast_methods[operation]) : NULL;
        int failed = !method || PyObject_SetAttrString((PyObject *)limiter, name, method);
        Py_XDECREF(method);
        if (failed)
            return NULL;
    }
    Py_RETURN_NONE;
}
