/* The in-process table: the twin of _PythonStore in _stores/memory.py.
 *
 * Cells live in slabs and are chained by number. The index grows by linear hashing, one chain at a
 * time, so no call ever pays for a rehash of the whole table. */
#include "core.h"
#include "engine.h"

#define SLAB 128
#define FIRST_CHAINS 64
#define SWEEP_FROM 256
#define SWEEP_STEPS 3
#define SWEEP_STEPS_WHEN_FULL 64
#define OVERFLOW_CELLS 1024
#define UNUSED UINT16_MAX /* In place of a kernel. */

/* Cell 0 is never used, so that 0 can end a chain. */
typedef struct {
    uint32_t *chains;
    Cell **slabs;
    uint32_t mask, chain_count; /* Chains from chain_count up to mask are not split off yet. */
    int64_t anchor;
    Id scatter;
    uint32_t generations;
    uint32_t keys, max_keys, overflows;
    uint32_t made, unused, cursor;
} Memory;

INLINE Cell *cell_at(const Memory *memory, uint32_t number) { return &memory->slabs[number / SLAB][number % SLAB]; }

/* Short keys arrive unhashed, so they are spread with a secret here. */
INLINE uint32_t spread(const Memory *memory, Id id)
{
    u128 product = (u128)(id.low ^ memory->scatter.low) * (id.high ^ memory->scatter.high);
    return (uint32_t)(((uint64_t)product ^ (uint64_t)(product >> 64)) * 0x9e3779b97f4a7c15 >> 32);
}

INLINE uint32_t *chain_of(const Memory *memory, Id id)
{
    uint32_t index = spread(memory, id) & memory->mask;
    return &memory->chains[index < memory->chain_count ? index : index & memory->mask >> 1];
}

INLINE void link_cell(Memory *memory, uint32_t number)
{
    Cell *cell = cell_at(memory, number);
    uint32_t *chain = chain_of(memory, cell->id);
    cell->next = *chain;
    *chain = number;
}

static void split_a_chain(Memory *memory)
{
    if (memory->chain_count > memory->mask) {
        uint32_t *grown = PyMem_RawRealloc(memory->chains, 2 * sizeof *grown * memory->chain_count);
        if (!grown)
            return;
        memory->chains = grown;
        memory->mask = 2 * memory->mask + 1;
    }
    uint32_t *old = &memory->chains[memory->chain_count & memory->mask >> 1], number = *old;
    *old = memory->chains[memory->chain_count++] = 0;
    while (number) {
        uint32_t next = cell_at(memory, number)->next;
        link_cell(memory, number);
        number = next;
    }
}

static void forget(Memory *memory, uint32_t number)
{
    Cell *cell = cell_at(memory, number);
    uint32_t *link = chain_of(memory, cell->id);
    while (*link != number)
        link = &cell_at(memory, *link)->next;
    *link = cell->next;
    --*(is_overflow(cell) ? &memory->overflows : &memory->keys);
    PyMem_RawFree((void *)(uintptr_t)cell->ring);
    *cell = (Cell){.kernel = UNUSED, .next = memory->unused};
    memory->unused = number;
}

static void sweep(Visit *visit, Memory *memory)
{
    if (memory->keys < least(SWEEP_FROM, memory->max_keys))
        return;
    /* In a full table, passing over overflow cells does not use up the search for a key to forget. */
    for (int step = 0, keys_seen = 0; step < 2 * OVERFLOW_CELLS && keys_seen < SWEEP_STEPS_WHEN_FULL; step++) {
        bool roomy = memory->keys < memory->max_keys;
        if (roomy && step >= SWEEP_STEPS)
            return;
        memory->cursor = memory->cursor < memory->made ? memory->cursor + 1 : 1;
        Cell *cell = cell_at(memory, memory->cursor);
        keys_seen += cell->kernel != UNUSED && !is_overflow(cell);
        if (cell->kernel != UNUSED && is_idle(visit, cell, roomy))
            forget(memory, memory->cursor);
    }
}

/* The number of a cell to use, or 0 if memory has run out. */
static uint32_t take_cell(Memory *memory)
{
    uint32_t number = memory->unused;
    if (number) {
        memory->unused = cell_at(memory, number)->next;
        return number;
    }
    number = memory->made + 1;
    if (number == 1 || number % SLAB == 0) {
        size_t slab = number / SLAB;
        if (!(slab & (slab - 1))) {
            Cell **grown = PyMem_RawRealloc(memory->slabs, (2 * slab + 1) * sizeof *grown);
            if (!grown)
                return 0;
            memory->slabs = grown;
        }
        if (!(memory->slabs[slab] = PyMem_RawMalloc(SLAB * sizeof(Cell))))
            return 0;
    }
    return memory->made = number;
}

static Cell *table_add(Visit *visit, const Row *Py_UNUSED(row), const Cell *cell)
{
    Memory *memory = visit->table;
    if (!is_overflow(cell)) {
        sweep(visit, memory);
        if (memory->keys >= memory->max_keys)
            return NULL;
    }
    uint32_t number = take_cell(memory);
    if (!number)
        return NULL;
    *cell_at(memory, number) = *cell;
    link_cell(memory, number);
    ++*(is_overflow(cell) ? &memory->overflows : &memory->keys);
    for (int i = 0; i < 2 && memory->chain_count / 2 < memory->made; i++)
        split_a_chain(memory);
    return cell_at(memory, number);
}

INLINE Cell *table_find(Visit *visit, const Row *Py_UNUSED(row), Id id)
{
    const Memory *memory = visit->table;
    for (uint32_t number = *chain_of(memory, id); number;) {
        Cell *cell = cell_at(memory, number);
        if (same_id(cell->id, id))
            return cell;
        number = cell->next;
    }
    return NULL;
}

/* It cannot be a key's id: the top byte of a packed key is its length, which is never 255. */
INLINE Id table_overflow_id(const Row *row)
{
    uint64_t group = (row->id.low * 0x9e3779b97f4a7c15 ^ row->id.high) * 0x9e3779b97f4a7c15 >> 40;
    return mix_ids((Id){group % OVERFLOW_CELLS, UINT64_MAX}, row->limit->id);
}

INLINE Cell *table_find_overflow(Visit *visit, const Row *row)
{
    return ((Memory *)visit->table)->overflows ? table_find(visit, row, table_overflow_id(row)) : NULL;
}

INLINE void table_save(Visit *Py_UNUSED(visit), const Row *Py_UNUSED(row)) {}
static void table_save_ring(Visit *Py_UNUSED(visit), Cell *Py_UNUSED(cell)) {}
INLINE Cell *table_saved(Visit *Py_UNUSED(visit)) { return NULL; }

INLINE uint32_t table_new_generation(Visit *visit, const Row *Py_UNUSED(row))
{
    Memory *memory = visit->table;
    return ++memory->generations ? memory->generations : ++memory->generations;
}

static uint64_t ring_new(Visit *Py_UNUSED(visit), const Limit *Py_UNUSED(limit), Cell *Py_UNUSED(cell), int order)
{
    return (uintptr_t)PyMem_RawMalloc(sizeof(Entry) << order);
}

static void ring_retire(Visit *Py_UNUSED(visit), uint64_t ring, int Py_UNUSED(order))
{
    PyMem_RawFree((void *)(uintptr_t)ring);
}

/* The GIL is the lock, or else the critical section. A fork finds neither held in mid-visit. */
static bool memory_visit(Table *table, Visit *visit, int operation, double Py_UNUSED(timeout))
{
    Memory *memory = table->state;
    Py_BEGIN_CRITICAL_SECTION(table);
    visit->table = memory;
    if (!visit->clock)
        visit->now = read_clock(CLOCK_MONOTONIC) + memory->anchor;
    engine_visit(visit, operation);
    Py_END_CRITICAL_SECTION();
    if (RARELY(visit->shortages))
        table_warn(table, visit->shortages);
    return true;
}

static void memory_close(Table *table)
{
    Memory *memory = table->state;
    for (uint32_t number = 1; number <= memory->made; number++)
        PyMem_RawFree((void *)(uintptr_t)cell_at(memory, number)->ring);
    for (uint32_t slab = 0; memory->made && slab <= memory->made / SLAB; slab++)
        PyMem_RawFree(memory->slabs[slab]);
    PyMem_RawFree(memory->slabs);
    PyMem_RawFree(memory->chains);
}

PyObject *memory_table(PyObject *module, PyObject *args)
{
    unsigned max_keys;
    unsigned long long secret[4];
    PyObject *warn;
    if (!PyArg_ParseTuple(args, "I(KKKK)O", &max_keys, &secret[0], &secret[1], &secret[2], &secret[3], &warn))
        return NULL;
    Table *table = table_new(module, sizeof(Memory), (Id){secret[0], secret[1]}, sizeof(Id), warn);
    if (!table)
        return NULL;
    Memory *memory = table->state;
    *memory = (Memory){
        .chains = PyMem_RawCalloc(FIRST_CHAINS, sizeof *memory->chains),
        .mask = FIRST_CHAINS - 1,
        .chain_count = FIRST_CHAINS,
        .anchor = read_clock(CLOCK_REALTIME) - read_clock(CLOCK_MONOTONIC),
        .scatter = {secret[2], secret[3]},
        .max_keys = max_keys,
    };
    table->visit = memory_visit;
    table->close = memory_close;
    if (!memory->chains)
        Py_SETREF(table, (Table *)PyErr_NoMemory());
    return (PyObject *)table;
}
