/* The twin of _core/engine.py. A table includes this file and defines the functions that it declares,
 * so that each table's whole path is compiled as one piece. It calls nothing in Python. */
#include <stddef.h>

#include "bucket.h"
#include "ledger.h"
#include "weighted.h"

/* The cell with this id, in the place where the row's key belongs. */
INLINE Cell *table_find(Visit *visit, const Row *row, Id id);
/* The overflow cell that the row's key would share, and its id. */
INLINE Id table_overflow_id(const Row *row);
INLINE Cell *table_find_overflow(Visit *visit, const Row *row);
/* Stores a copy of the cell. NULL if there is no room; overflow cells have room of their own. */
static Cell *table_add(Visit *visit, const Row *row, const Cell *cell);
/* Called before each cell is changed. */
INLINE void table_save(Visit *visit, const Row *row);
static void table_save_ring(Visit *visit, Cell *cell);
INLINE uint32_t table_new_generation(Visit *visit, const Row *row);

INLINE bool is_overflow(const Cell *cell) { return cell->inexact_until == NEVER; }
INLINE int64_t until(int64_t instant, int64_t now) { return instant < NEVER ? instant - now : NEVER; }

INLINE bool is_in_visit(const Visit *visit, const Cell *cell)
{
    for (int i = 0; i < visit->count; i++)
        if (visit->rows[i].cell == cell)
            return true;
    return false;
}

/* Whether a table may forget this cell. One with room to spare waits a second, as the key may be back. */
INLINE bool is_idle(const Visit *visit, const Cell *cell, bool roomy)
{
    return visit->now >= cell->expires + (roomy ? 1000000 : 0) && visit->now >= cell->blocked_until &&
           cell->clock == visit->clock && !is_in_visit(visit, cell);
}

INLINE void find(Visit *visit, Row *row)
{
    row->cell = table_find(visit, row, row->id);
    if (RARELY(!row->cell))
        row->cell = table_find_overflow(visit, row);
}

/* Gives the key a cell of its own, which inherits from the overflow one, or else an overflow one. */
COLD void adopt(Visit *visit, Row *row)
{
    Cell blank = {.id = row->id, .clock = visit->clock, .kernel = (uint16_t)row->limit->kernel};
    Cell own = blank, *overflow = row->cell;
    if (overflow && visit->now < overflow->expires) {
        own.at = overflow->at;
        own.expires = overflow->expires;
        own.inexact_until = least(overflow->expires, NEVER - 1);
        own.generation = table_new_generation(visit, row);
        own.level = overflow->level;
        if (own.kernel == LEDGER)
            own.newest.before = own.newest.total - (uint64_t)ledger_used(visit, overflow, most(visit->now, own.at));
    }
    Cell *added = table_add(visit, row, &own);
    if (!added)
        visit->shortages |= SHORT_OF_CELLS;
    if (!added && !overflow) {
        blank.id = table_overflow_id(row);
        blank.inexact_until = NEVER;
        added = table_add(visit, row, &blank);
    }
    row->cell = added ? added : overflow;
}

INLINE bool claim(Visit *visit, Row *row)
{
    if (RARELY(!row->cell || is_overflow(row->cell)))
        adopt(visit, row);
    return row->cell != NULL;
}

/* The row's cell, ready to be written. */
INLINE Cell *edit(Visit *visit, Row *row)
{
    table_save(visit, row);
    row->cell->clock = visit->clock;
    return row->cell;
}

INLINE void judge(Visit *visit, Row *row, int kernel, bool charging)
{
    const Limit *limit = row->limit;
    const Cell *cell = row->cell;
    int64_t now = visit->now, need = row->cost - row->overdraft, room = limit->capacity;
    int64_t wait = need > room ? NEVER : 0, reset = 0, delay = 0, left = 0;
    if (cell && now < cell->expires) {
        int64_t t = most(now, cell->at);
        room = kernel == BUCKET   ? bucket_room(limit, cell, t)
               : kernel == LEDGER ? limit->capacity - ledger_used(visit, cell, t)
                                  : weighted_room(limit, cell, t);
        reset = until(cell->expires, now);
        if (need > room && need && !wait) {
            wait = kernel == BUCKET   ? bucket_wait(limit, cell, t, need)
                   : kernel == LEDGER ? ledger_wait(visit, limit, cell, t, need)
                                      : weighted_wait(limit, cell, t, need);
            wait = least(reset, wait + t - now);
        } else if (kernel == BUCKET && limit->leaky_burst && need && !wait && (delay = bucket_delay(limit, cell, t))) {
            delay = least(reset, delay + t - now);
            if (delay > row->max_delay) {
                wait = delay - row->max_delay;
                delay = 0;
            }
        }
        /* There is no need to work out `reset` if a charge is about to overwrite it. */
        bool replaced = charging && need && !wait && now >= cell->blocked_until;
        if (room >= limit->capacity)
            reset = 0;
        else if (kernel == BUCKET && !replaced)
            reset = least(reset, bucket_wait(limit, cell, t, limit->capacity) + t - now);
    }
    row->used = limit->capacity - room;
    if (RARELY(cell && now < cell->blocked_until)) {
        left = cell->blocked_until - now;
        wait = most(wait, left);
        reset = most(reset, left);
        room = delay = 0;
    }
    row->remaining = most(room, 0);
    row->wait = wait;
    row->reset = reset;
    row->delay = delay;
    row->blocked_for = left;
    row->stamp = row->generation = 0;
    row->degraded = cell && now < cell->inexact_until;
    if (RARELY(row->degraded)) { /* A cell holds others' usage for no longer than its overflow cell does. */
        const Cell *overflow = table_find_overflow(visit, row);
        row->merged = !overflow || now >= overflow->expires;
    }
}

INLINE int64_t charge(Visit *visit, Row *row, int kernel, int64_t cost)
{
    Cell *cell = edit(visit, row);
    bool fresh = visit->now >= cell->expires;
    int64_t t = fresh ? visit->now : most(visit->now, cell->at);
    if (fresh)
        cell->generation = is_overflow(cell) ? 0 : table_new_generation(visit, row);
    int64_t stamp = kernel == BUCKET   ? bucket_charge(row->limit, cell, fresh, t, cost)
                   : kernel == LEDGER ? ledger_charge(visit, row->limit, cell, fresh, t, cost)
                                      : weighted_charge(row->limit, cell, fresh, t, cost);
    cell->at = t;
    return stamp;
}

INLINE void admit(Visit *visit, Row *row, int kernel)
{
    row->stamp = charge(visit, row, kernel, row->cost);
    row->remaining = most(row->remaining - row->cost, 0);
    row->used += row->cost;
    row->reset = until(row->cell->expires, visit->now);
    row->generation = row->cell->generation;
    row->degraded = visit->now < row->cell->inexact_until;
}

/* With nowhere to record a charge, only a refusal keeps the promise. */
COLD void refuse_for_lack_of_room(Row *row)
{
    row->remaining = row->delay = 0;
    row->wait = row->reset = row->limit->period;
    row->degraded = true;
    row->merged = false;
}

/* `count` and `kernel` are constants where the caller knows them; a kernel of -1 is read from each row. */
INLINE void decide(Visit *visit, bool charging, int count, int kernel)
{
    Row *rows = visit->rows, *end = rows + count;
    int64_t refused = 0;
    for (Row *row = rows; row < end; row++) {
        find(visit, row);
        judge(visit, row, kernel < 0 ? row->limit->kernel : kernel, charging && count == 1);
        refused |= row->wait;
    }
    if (refused || !charging)
        return;
    for (Row *row = rows; row < end; row++) {
        if (row->cost && RARELY(!claim(visit, row))) {
            refuse_for_lack_of_room(row);
            return;
        }
    }
    for (Row *row = rows; row < end; row++)
        if (row->cost)
            admit(visit, row, kernel < 0 ? row->limit->kernel : kernel);
}

/* The cell must have been saved. */
COLD void refund(Visit *visit, Row *row, int64_t amount, int64_t stamp)
{
    Cell *cell = row->cell;
    int64_t t = most(visit->now, cell->at);
    /* If this writer dies, its mark is put back and the refund will be repeated, so all of that must be undone. */
    if (visit->rows->duration && cell->ring && stamp < cell->expires)
        table_save_ring(visit, cell);
    bool changed = row->limit->kernel == BUCKET   ? bucket_refund(row->limit, cell, t, amount, stamp)
                   : row->limit->kernel == LEDGER ? ledger_refund(visit, cell, t, amount, stamp)
                                                  : weighted_refund(row->limit, cell, t, amount, stamp);
    if (changed) {
        cell->at = t;
        cell->expires = cell->expires > t ? cell->expires : 0;
    }
}

COLD void change(Visit *visit, int operation, Row *row)
{
    int64_t now = visit->now, cost = row->cost, stamp = row->stamp, generation = row->generation;
    Cell *cell = row->cell;
    bool is_current = cell && generation && cell->generation == generation && now < cell->expires;
    row->remaining = row->wait = row->reset = row->delay = row->blocked_for = row->stamp = row->generation = 0;
    row->used = row->degraded = 0;

    if (operation == SETTLE && cost > 0) {
        if (claim(visit, row)) {
            row->stamp = charge(visit, row, row->limit->kernel, cost);
            row->generation = row->cell->generation;
        }
    } else if (operation == SETTLE && is_current) {
        edit(visit, row);
        refund(visit, row, -cost, stamp);
    } else if (operation == RENEW && is_current && cell->kernel == LEDGER) {
        if (ledger_held(visit, cell, most(now, cell->at), stamp) >= cost) {
            row->stamp = charge(visit, row, LEDGER, cost);
            row->generation = generation;
            refund(visit, row, cost, stamp);
        }
    } else if (operation == BLOCK) {
        row->degraded = !claim(visit, row) || is_overflow(row->cell);
        if (!row->degraded) {
            cell = edit(visit, row);
            cell->blocked_until = most(cell->blocked_until, now + row->duration);
        }
    } else if (operation == RESET && cell && !is_overflow(cell)) {
        edit(visit, row);
        cell->expires = cell->blocked_until = cell->inexact_until = 0;
    } else if (operation == UNBLOCK && cell && cell->blocked_until) {
        edit(visit, row)->blocked_until = 0;
    }
}

COLD void amend(Visit *visit)
{
    Row *mark = visit->rows;
    find(visit, mark);
    mark->degraded = !claim(visit, mark) || is_overflow(mark->cell);
    if (mark->degraded)
        return;
    Cell *cell = edit(visit, mark);
    int64_t stamp = visit->now < cell->blocked_until ? cell->at : 0;
    cell->blocked_until = visit->now + mark->duration;
    cell->at = most(stamp, mark->stamp);
    for (Row *row = mark + 1; row < mark + visit->count; row++) {
        find(visit, row);
        row->stamp = stamp ? stamp : row->stamp;
        change(visit, stamp == NEVER ? AMEND : mark->stamp == NEVER ? SETTLE : RENEW, row); /* AMEND only clears it. */
        cell->at = most(cell->at, row->stamp);
    }
    mark->stamp = stamp;
    mark->generation = 0;
}

/* Each row's cell must be NULL, or its key's own. */
INLINE void engine_visit(Visit *visit, int operation)
{
    if (RARELY(operation == AMEND)) {
        amend(visit);
    } else if (RARELY(operation > PEEK)) {
        for (int i = 0; i < visit->count; i++) {
            find(visit, &visit->rows[i]);
            change(visit, operation, &visit->rows[i]);
        }
    } else if (visit->count != 1) {
        decide(visit, operation == HIT, visit->count, -1);
    } else if (visit->rows->limit->kernel == BUCKET) {
        decide(visit, operation == HIT, 1, BUCKET);
    } else if (visit->rows->limit->kernel == LEDGER) {
        decide(visit, operation == HIT, 1, LEDGER);
    } else {
        decide(visit, operation == HIT, 1, WEIGHTED);
    }
}
