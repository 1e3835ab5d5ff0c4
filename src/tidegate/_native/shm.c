/* The shared-memory table. _stores/shm.py opens and checks the file; shm.h lays it out. */
#include "core.h"

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>

#include "engine.h"
#include "shm_arena.h"
#include "shm_locks.h"
#include "shm_growth.h"
#include "shm_reclaim.h"

/* The resources of one visit. */
typedef struct {
    Shm *shm;
    Set *set; /* In a visit of one limit. */
    Journal *journal; /* In a visit of several. */
    int retired_count;
    struct {
        uint64_t ring;
        int order;
    } retired[MAX_LIMITS];
} Work;

INLINE Shm *shm_of(const Visit *visit) { return ((Work *)visit->table)->shm; }
INLINE uint8_t tag_of(Id id) { return (uint8_t)id.high ? (uint8_t)id.high : 1; }

INLINE Set *set_for(const Visit *visit, const Row *row)
{
    const Work *work = visit->table;
    return RARELY(!work->set) ? set_of(work->shm, row->id) : work->set;
}

INLINE Cell *find_among(Set *set, int first, int end, Id id)
{
    const uint8_t *tag = set->tags + first;
    for (; (tag = memchr(tag, tag_of(id), (size_t)(set->tags + end - tag))); tag++)
        if (same_id(set->cells[tag - set->tags].id, id))
            return &set->cells[tag - set->tags];
    return NULL;
}

/* Each row's own cell was looked for when its set was locked, but an earlier row may have added it since. */
INLINE Cell *table_find(Visit *visit, const Row *row, Id id)
{
    return RARELY(!row->cell) ? find_among(set_for(visit, row), 0, OWN_WAYS, id) : row->cell;
}

INLINE Id table_overflow_id(const Row *row) { return row->limit->id; }

INLINE Cell *table_find_overflow(Visit *visit, const Row *row)
{
    return find_among(set_for(visit, row), OWN_WAYS, WAYS, table_overflow_id(row));
}

/* An empty cell equals no cell, so adding one needs no undo: it is there whole, or not at all. */
static Cell *table_add(Visit *visit, const Row *row, const Cell *cell)
{
    Set *set = set_for(visit, row);
    uint8_t *first = set->tags + (is_overflow(cell) ? OWN_WAYS : 0);
    size_t count = is_overflow(cell) ? WAYS - OWN_WAYS : OWN_WAYS;
    if (!memchr(first, 0, count))
        forget_idle(shm_of(visit), visit, set, 0);
    uint8_t *tag = memchr(first, 0, count);
    if (!tag)
        return NULL;
    set->cells[tag - set->tags] = *cell;
    WRITE_IN_ORDER(*tag, tag_of(cell->id));
    return &set->cells[tag - set->tags];
}

INLINE void table_save(Visit *visit, const Row *row)
{
    Work *work = visit->table;
    Journal *journal = work->journal;
    Undo *undo = journal ? &journal->undos[journal->count] : &work->set->undo;
    undo->image = *row->cell;
    WRITE_IN_ORDER(undo->offset, (uint64_t)((char *)row->cell - work->shm->base));
    if (journal) {
        __atomic_store_n(&journal->count, journal->count + 1, __ATOMIC_RELEASE);
        atomic_signal_fence(memory_order_seq_cst);
    }
}

INLINE Cell *table_saved(Visit *visit)
{
    Work *work = visit->table;
    return work->journal ? &work->journal->undos[work->journal->count - 1].image : &work->set->undo.image;
}

INLINE uint32_t table_new_generation(Visit *visit, const Row *row)
{
    Set *set = set_for(visit, row);
    return ++set->generations ? set->generations : ++set->generations;
}

/* Other keys keep their rings until the arena is full, and then give way only to a ledger that has to grow. */
static uint64_t ring_new(Visit *visit, const Limit *limit, Cell *cell, int order)
{
    cell->next = limit->leased ? 0 : MAY_BE_MERGED;
    uint64_t ring = arena_take(shm_of(visit), order);
    return ring || order <= cell->order ? ring : reclaim(shm_of(visit), visit, order);
}

static void ring_retire(Visit *visit, uint64_t ring, int order)
{
    Work *work = visit->table;
    work->retired[work->retired_count].ring = ring;
    work->retired[work->retired_count++].order = order;
}

/* The cell goes on with a copy, if there is room, so that its saved image keeps the ring as it was. */
static void table_save_ring(Visit *visit, Cell *cell)
{
    Shm *shm = shm_of(visit);
    uint64_t ring = arena_take(shm, cell->order);
    if (!ring && shm->growth)
        ring = grow_arena(shm, cell->order);
    if (ring) {
        memcpy(shm->base + ring, shm->base + cell->ring, sizeof(Entry) << cell->order);
        ring_retire(visit, cell->ring, cell->order);
        cell->ring = ring;
    }
}

/* The clock is read under the locks, so that a key's time never runs backwards. */
INLINE void read_time(Visit *visit)
{
    if (!visit->clock)
        visit->now = read_clock(CLOCK_MONOTONIC) + shm_of(visit)->anchor;
}

static bool has_room(const Visit *visit, const Set *set)
{
    uint8_t free = 0, wanted = 0;
    for (int way = 0; way < OWN_WAYS; way++)
        free += !set->tags[way];
    for (const Row *row = visit->rows; row < visit->rows + visit->count; row++)
        wanted += !row->cell && set_of(shm_of(visit), row->id) == set;
    return free >= wanted;
}

/* For a row with no cell in the set that was locked for it. Returns whether the visit has to start again, because
 * another process has just split the set, or this one has, to make room. */
COLD bool must_start_again(Visit *visit, int operation, const Row *row, Set *set)
{
    Shm *shm = shm_of(visit);
    if (set_of(shm, row->id) != set)
        return true;
    if (!shm->growth || operation == PEEK || has_room(visit, set))
        return false;
    forget_idle(shm, visit, set, 0);
    return !has_room(visit, set) && split(shm, visit, row, set);
}

INLINE bool visit_one(Work *work, Visit *visit, int operation, int64_t deadline)
{
    Row *row = visit->rows;
    Set *set;
    for (;; pthread_mutex_unlock(&set->lock)) {
        set = work->set = set_of(work->shm, row->id);
        /* These misses then overlap with that of the lock. */
        __builtin_prefetch(set->tags);
        __builtin_prefetch(&set->undo, 1);
        __builtin_prefetch((char *)&set->undo + 64, 1);
        if (!lock_set(work->shm, set, deadline))
            return false;
        read_time(visit);
        row->cell = find_among(set, 0, OWN_WAYS, row->id);
        if (!RARELY(!row->cell && must_start_again(visit, operation, row, set)))
            break;
    }
    engine_visit(visit, operation);
    WRITE_IN_ORDER(set->undo.offset, 0);
    pthread_mutex_unlock(&set->lock);
    return true;
}

COLD bool visit_several(Visit *visit, int operation, int64_t deadline)
{
    Work *work = visit->table;
    work->set = NULL;
    Set *sets[MAX_LIMITS], *homes[MAX_LIMITS]; /* In the order of locking, and by row. */
    int count = 0, held = 0;
    for (int i = 0; i < visit->count; i++) {
        Set *set = homes[i] = set_of(work->shm, visit->rows[i].id);
        int place = 0;
        while (place < count && sets[place] < set)
            place++;
        if (place == count || sets[place] != set) {
            for (int later = count++; later > place; later--)
                sets[later] = sets[later - 1];
            sets[place] = set;
        }
    }
    if (!(work->journal = lock_journal(work->shm, deadline)))
        return false;
    while (held < count && lock_set(work->shm, sets[held], deadline))
        held++;
    bool again = false;
    if (held == count) {
        read_time(visit);
        for (int i = 0; i < visit->count; i++)
            visit->rows[i].cell = find_among(homes[i], 0, OWN_WAYS, visit->rows[i].id);
        for (int i = 0; i < visit->count && !again; i++)
            again = !visit->rows[i].cell && must_start_again(visit, operation, &visit->rows[i], homes[i]);
        if (!again)
            engine_visit(visit, operation);
        WRITE_IN_ORDER(work->journal->count, 0);
    }
    for (int i = 0; i < held; i++)
        pthread_mutex_unlock(&sets[i]->lock);
    pthread_mutex_unlock(&work->journal->lock);
    return again ? visit_several(visit, operation, deadline) : held == count;
}

INLINE bool attempt(Shm *shm, Visit *visit, int operation, int64_t deadline)
{
    Work work;
    work.shm = shm;
    work.journal = NULL;
    work.retired_count = 0;
    visit->table = &work;
    visit->base = (uintptr_t)shm->base;
    bool done = visit->count == 1 ? visit_one(&work, visit, operation, deadline)
                                  : visit_several(visit, operation, deadline);
    for (int i = 0; RARELY(i < work.retired_count); i++)
        arena_free(shm, work.retired[i].ring, work.retired[i].order);
    visit->table = NULL;
    return done;
}

COLD bool attempt_and_wait(Shm *shm, Visit *visit, int operation, double timeout)
{
    bool done;
    Py_BEGIN_ALLOW_THREADS;
    done = attempt(shm, visit, operation, read_clock(CLOCK_MONOTONIC) + (int64_t)(timeout * 1e6));
    Py_END_ALLOW_THREADS;
    return done;
}

static bool shm_visit(Table *table, Visit *visit, int operation, double timeout)
{
    bool done = attempt(table->state, visit, operation, 0);
    if (RARELY(!done) && timeout > 0)
        done = attempt_and_wait(table->state, visit, operation, timeout);
    if (RARELY(visit->shortages))
        table_warn(table, visit->shortages);
    return done;
}

#define SETS_IN_SAMPLE 64 /* Keys are spread by a secret hash, so the first sets are as good as any. */

/* The shares in use of the cells and of the arena that it can have. It is an estimate, and takes no lock. Idle keys
 * stay until their room is wanted, so they are told apart by their times. */
static PyObject *shm_occupancy(const Table *table)
{
    const Shm *shm = table->state;
    int64_t now = read_clock(CLOCK_MONOTONIC) + shm->anchor, set_count = least(sets_in_use(shm), SETS_IN_SAMPLE);
    double live_cells = 0, live_entries = 0, all_entries = 0, free_units = 0;
    for (uint32_t number = 0; number < set_count; number++) {
        const Set *set = set_at(shm, number);
        for (int way = 0; way < OWN_WAYS; way++) {
            const Cell *cell = &set->cells[way];
            if (!set->tags[way])
                continue;
            double entries = cell->ring ? (double)(1ull << cell->order % ORDERS) : 0;
            all_entries += entries;
            if (now < cell->expires || now < cell->blocked_until) {
                live_cells++;
                live_entries += entries;
            }
        }
    }
    uint32_t word_count = words_in_use(shm);
    for (uint32_t word = 0; word < word_count; word++)
        free_units += __builtin_popcountll(~shm->bitmap[word]);
    double cells = live_cells / (double)(set_count * OWN_WAYS), taken = 1 - free_units / (64.0 * word_count);
    if (shm->growth) {
        int64_t for_sets = shm->growth->held[FOR_SETS], for_rings = shm->growth->held[FOR_RINGS];
        cells *= (double)for_sets / (double)(for_sets + spare_extents(shm, FOR_SETS));
        taken = (for_rings - free_units * UNIT / EXTENT) / (double)most(1, for_rings + spare_extents(shm, FOR_RINGS));
    }
    return Py_BuildValue("dd", cells, all_entries > 0 ? taken * live_entries / all_entries : taken);
}

static void shm_close(Table *table)
{
    Shm *shm = table->state;
    if (shm->base)
        munmap(shm->base, shm->size);
    if (has_file(shm))
        close(shm->descriptor);
}

/* Makes an empty file into an empty table, or else sets errno. */
static bool shm_create(Shm *shm)
{
    Growth *growth = shm->growth;
    uint64_t end = growth ? shm->arena + EXTENT : shm->size;
    do /* A page that could not be had later would be a SIGBUS. */
        errno = posix_fallocate(shm->descriptor, 0, (off_t)end);
    while (errno == EINTR);
    if (errno)
        return false;
    if (growth) {
        *growth = (Growth){end, end, shm->arena + (FIRST_SETS - 1) * sizeof(Set), {[FOR_SETS] = 1}, FIRST_SETS - 1};
        memset((void *)shm->bitmap, 0xFF, shm->word_count * sizeof *shm->bitmap);
        for (uint32_t i = 0; i < FIRST_SETS; i++)
            shm->directory[i] = (uint32_t)((shm->arena + i * sizeof(Set)) / UNIT);
    }
    bool valid = true;
    for (uint32_t i = 0; valid && i < shm->journal_count; i++)
        valid = lock_init(&shm->journals[i].lock);
    for (uint32_t i = 0; valid && i < shm->set_count; i++)
        valid = lock_init(&shm->sets[i].lock);
    errno = ENOTSUP;
    return valid;
}

/* Maps all that the file can grow to, so that nothing ever moves. */
PyObject *shm_table(PyObject *module, PyObject *args)
{
    int descriptor, grows, create;
    long long anchor;
    const char *secret;
    Py_ssize_t size, secret_size;
    Id seed;
    PyObject *warn = Py_None;
    if (!PyArg_ParseTuple(args, "ipny#Lp|O", &descriptor, &grows, &size, &secret, &secret_size, &anchor, &create,
                          &warn))
        return NULL;
    if (secret_size != sizeof seed || size < (grows ? 4000000 : 64000))
        return PyErr_Format(PyExc_ValueError, "expected a larger size, and a seed of %zu bytes", sizeof seed);
    memcpy(&seed, secret, sizeof seed);

    Table *table = table_new(module, sizeof(Shm), seed, 0, warn);
    if (!table)
        return NULL;
    Shm *shm = table->state;
    table->visit = shm_visit;
    table->close = shm_close;
    table->occupancy = shm_occupancy;
    struct stat file;
    void *base = MAP_FAILED;
    shm->descriptor = -1;
    if (!fstat(descriptor, &file) && (shm->descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, 3)) >= 0) {
        shm->device = file.st_dev;
        shm->inode = file.st_ino;
        base = mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    }
    if (base != MAP_FAILED) {
        shm->base = base;
        shm->size = (size_t)size;
        shm->anchor = anchor;
        table->change_mark = (int64_t *)(shm->base + CHANGE_MARK_AT);
        shm_lay_out(shm, grows);
    }
    if (!shm->base || (create && !shm_create(shm))) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_CLEAR(table);
    }
    return (PyObject *)table;
}

/* Processes can share a store only if their mutexes are alike. */
PyObject *shm_layout(void)
{
#ifdef __GLIBC__
    return PyBytes_FromFormat("glibc-%zu", sizeof(pthread_mutex_t));
#else
    return PyBytes_FromFormat("other-%zu", sizeof(pthread_mutex_t));
#endif
}
#endif
