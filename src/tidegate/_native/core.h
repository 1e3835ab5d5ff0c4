/* What the files of the extension share. */
#ifndef TIDEGATE_CORE_H
#define TIDEGATE_CORE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>
#include <time.h>

#include "hash.h"

#if PY_VERSION_HEX < 0x030D0000
#define Py_BEGIN_CRITICAL_SECTION(object) {
#define Py_END_CRITICAL_SECTION() }
#endif

INLINE int64_t read_clock(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (int64_t)now.tv_sec * 1000000 + (uint32_t)now.tv_nsec / 1000;
}

/* Each interpreter has its own. Nothing that refers to a Python object is static.
 * It holds only references, which module.c goes through as an array. */
typedef struct {
    PyTypeObject *table_type, *fast_path_type, *limiter_base_type, *decision_type, *stock_type, *summary_type;
    PyTypeObject *observation_type;
    PyObject *call_type, *result_type, *header_names, *observation_fields, *notify;
    PyObject *python_methods[2]; /* Limiter's own, by operation. */
    PyObject *empty_key, *unit_cost;
    PyObject *now_name, *limiter_name, *observer_name, *summaries_name; /* Of attributes. */
} ModuleState;

extern PyModuleDef module_definition;

#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* The head of every kind of table. */
typedef struct Table Table;
struct Table {
    PyObject_HEAD
    /* Carries out a visit, unless it would have to wait over `timeout` seconds for a lock. */
    bool (*visit)(Table *table, Visit *visit, int operation, double timeout);
    void (*close)(Table *table); /* Frees what `state` refers to. */
    PyObject *(*occupancy)(const Table *table); /* NULL unless it is shared. */
    int64_t *change_mark; /* NULL unless it is shared. Python reads and writes it as the table's buffer. */
    void *state;
    Id seed;
    size_t packed_below; /* Shorter keys are kept as they are, and not hashed. */
    PyObject *warn; /* Called once with each kind of shortage. */
    _Atomic unsigned warned;
};

/* A limiter's limits, bound to a table and a clock. */
typedef struct {
    PyObject_VAR_HEAD
    const ModuleState *module;
    Table *table;
    PyObject *owner; /* The tuple of Python Limits. */
    PyObject *names;
    PyObject *clock; /* NULL for the real one. */
    PyObject *blocked_keys; /* These three are the `Blocked` of _stores/base.py. */
    const volatile int64_t *store_mark, *seen_mark;
    void *spare; /* The memory of a dead decision, kept for the next. */
    uint32_t clock_number;
    Py_buffer marks[2];
    Limit limits[];
} FastPath;

/* As in _core/decision.py. */
enum { CHARGING = 1, COST_BY_NAME = 2 };

typedef struct {
    PyObject_VAR_HEAD
    FastPath *path;
    PyObject *reservation;
    int flags;
    Row rows[]; /* Each owns a reference to its canonical key. */
} Decision;

extern PyType_Spec table_spec, fast_path_spec, limiter_base_spec, decision_spec, stock_spec, summary_spec;

/* table.c */
Table *table_new(PyObject *module, size_t state_size, Id seed, size_t packed_below, PyObject *warn);
void table_warn(Table *table, unsigned shortages);
bool read_limit(const Table *table, PyObject *source, Limit *limit);
bool read_manual_clock(const ModuleState *module, PyObject *clock, int64_t *now, uint32_t *number);
PyObject *results_of(const ModuleState *module, const Row *rows, Py_ssize_t count);

/* keys.c */
#define MAX_KEY 65536
PyObject *canonical_key(PyObject *key);

INLINE bool is_plain_text(PyObject *key)
{
    return PyUnicode_CheckExact(key) && PyUnicode_IS_COMPACT_ASCII(key) && PyUnicode_GET_LENGTH(key) <= MAX_KEY;
}

INLINE Id hash_bytes(const Table *table, const void *data, Py_ssize_t size)
{
    if ((size_t)size < table->packed_below)
        return pack_key(data, (size_t)size);
    return sip_hash(table->seed, data, (size_t)size);
}

INLINE Id hash_text(const Table *table, PyObject *plain)
{
    return hash_bytes(table, (PyASCIIObject *)plain + 1, PyUnicode_GET_LENGTH(plain));
}

bool hash_key(const Table *table, PyObject *canonical, Id *id);

/* fast_path.c */
PyObject *accelerate(PyObject *module, PyObject *args);

/* summary.c */
bool count_rows(PyObject *summaries, PyObject *decision);
PyObject *count_decision(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* stocks.c */
PyObject *stock_table(PyObject *module, PyObject *args);
PyObject *monotonic(PyObject *module, PyObject *unused);

/* memory.c */
PyObject *memory_table(PyObject *module, PyObject *args);

/* shm.c */
PyObject *shm_table(PyObject *module, PyObject *args);
PyObject *shm_layout(void);

#endif
