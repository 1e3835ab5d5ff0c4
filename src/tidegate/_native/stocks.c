/* The twin of _limiter/prefetch/stocks.py: a table that answers from what this process has in hand, or not at all. */
#include "core.h"

/* The fields mean what those of StockState in stocks.py do. */
typedef struct {
    PyObject_HEAD
    long long units, until, stamp, generation;
    long long least_refused, most_refused, refused_until, retry_at, blocked_until;
    long long remaining, reset_at;
    long long calls_seen, units_seen;
} StockState;

typedef struct {
    PyObject *acquire, *release; /* The methods of the lock that guards the shelves and all in them. */
    PyObject *shelves; /* For each limit, a dict from key to StockState. */
    PyObject *arguments; /* The tuple that keeps those alive. */
    PyTypeObject *state_type;
} Stocks;

INLINE bool covers(const StockState *stock, int64_t cost, int64_t now)
{
    return stock && now < stock->until && cost <= stock->units;
}

INLINE bool refuses(const StockState *stock, int64_t cost, int64_t now)
{
    return stock && now < stock->refused_until && cost >= stock->least_refused && cost <= stock->most_refused &&
           !covers(stock, cost, now);
}

INLINE int64_t time_left(int64_t instant, int64_t now) { return instant < NEVER ? most(instant - now, 0) : NEVER; }

INLINE void count_demand(StockState *stock, int64_t cost)
{
    stock->calls_seen++;
    stock->units_seen = least(stock->units_seen + cost, MAX_USAGE);
}

INLINE bool answer(const Stocks *stocks, Visit *visit, bool charging)
{
    StockState *found[MAX_LIMITS];
    int64_t now = visit->now;
    bool is_covered = true, is_refused = false;
    for (int i = 0; i < visit->count; i++) {
        const Row *row = &visit->rows[i];
        PyObject *stock = PyDict_GetItemWithError(PyTuple_GET_ITEM(stocks->shelves, row->limit->index), row->key);
        found[i] = stock && PyObject_TypeCheck(stock, stocks->state_type) ? (StockState *)stock : NULL;
        is_covered &= covers(found[i], row->cost, now);
        is_refused |= refuses(found[i], row->cost, now);
    }
    if (!is_covered && !is_refused)
        return false;

    for (int i = 0; i < visit->count; i++) {
        Row *row = &visit->rows[i];
        StockState *stock = found[i];
        row->wait = row->delay = row->blocked_for = row->stamp = row->generation = 0;
        row->degraded = false;
        if (refuses(stock, row->cost, now)) {
            row->wait = time_left(stock->retry_at, now);
            row->blocked_for = time_left(stock->blocked_until, now);
            if (charging)
                count_demand(stock, row->cost);
        } else if (is_covered && charging) {
            stock->units -= row->cost;
            stock->remaining -= row->cost;
            row->stamp = stock->stamp;
            row->generation = stock->generation;
            count_demand(stock, row->cost);
        }
        if (row->cost > row->limit->capacity)
            row->wait = NEVER;
        row->used = stock ? row->limit->capacity - stock->remaining : 0;
        row->remaining = row->blocked_for ? 0 : most(row->limit->capacity - row->used, 0);
        row->reset = stock ? time_left(stock->reset_at, now) : 0;
    }
    return true;
}

static bool stocks_visit(Table *table, Visit *visit, int operation, double Py_UNUSED(timeout))
{
    const Stocks *stocks = table->state;
    PyObject *locked = PyObject_CallOneArg(stocks->acquire, Py_False);
    bool is_locked = locked == Py_True;
    Py_XDECREF(locked);
    if (!is_locked)
        return false;
    if (!visit->clock)
        visit->now = read_clock(CLOCK_MONOTONIC);
    bool is_answered = answer(stocks, visit, operation == HIT);
    Py_XDECREF(PyObject_CallNoArgs(stocks->release));
    return is_answered;
}

static void stocks_close(Table *table) { Py_DECREF(((Stocks *)table->state)->arguments); }

/* For a FastPath with one limit for each shelf, and for nothing else. */
PyObject *stock_table(PyObject *module, PyObject *args)
{
    Stocks given = {.state_type = ((ModuleState *)PyModule_GetState(module))->stock_type};
    if (!PyArg_ParseTuple(args, "OOO!", &given.acquire, &given.release, &PyTuple_Type, &given.shelves))
        return NULL;
    Table *table = table_new(module, sizeof given, (Id){0, 0}, sizeof(Id), Py_None);
    if (table) {
        given.arguments = Py_NewRef(args);
        *(Stocks *)table->state = given;
        table->visit = stocks_visit;
        table->close = stocks_close;
    }
    return (PyObject *)table;
}

/* On some systems, Python's own is another clock. */
PyObject *monotonic(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyLong_FromLongLong(read_clock(CLOCK_MONOTONIC));
}

#define FIELD(name) {#name, T_LONGLONG, offsetof(StockState, name), 0, NULL}

static PyMemberDef members[] = {
    FIELD(units),         FIELD(until),        FIELD(stamp),         FIELD(generation),
    FIELD(least_refused), FIELD(most_refused), FIELD(refused_until), FIELD(retry_at),   FIELD(blocked_until),
    FIELD(remaining),     FIELD(reset_at),     FIELD(calls_seen),    FIELD(units_seen),
    {0},
};
static PyType_Slot slots[] = {{Py_tp_members, members}, {0, NULL}};

PyType_Spec stock_spec = {"tidegate._native.extension.StockState", sizeof(StockState), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_IMMUTABLETYPE, slots};
