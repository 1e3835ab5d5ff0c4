/* The data that the kernels work on. It holds no Python object and, in a cell, no pointer that is
 * tied to one process, so the same code runs in private and in shared memory. */
#ifndef TIDEGATE_STATE_H
#define TIDEGATE_STATE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* As in _core/. */
#define MAX_COUNT INT64_C(1000000000000)
#define MAX_USAGE INT64_C(1000000000000000)
#define HORIZON (INT64_C(36525) * 86400 * 1000000)
#define NEVER (INT64_C(1) << 53)
#define MAX_LIMITS 64
enum { BUCKET, LEDGER, WEIGHTED };
enum { HIT, PEEK, SETTLE, RENEW, BLOCK, RESET, UNBLOCK, AMEND = 8 };
enum { SHORT_OF_CELLS = 1, SHORT_OF_ENTRIES = 2 }; /* As in _stores/memory.py. */

#define INLINE static inline __attribute__((always_inline))
#define COLD static __attribute__((noinline))
#define RARELY(condition) __builtin_expect(!!(condition), 0)

/* A write that no other write crosses. Another process sees them only after a lock has passed to it,
 * so it is enough that the compiler keeps the order. */
#define WRITE_IN_ORDER(target, value)                                                                                 \
    do {                                                                                                              \
        atomic_signal_fence(memory_order_seq_cst);                                                                    \
        __atomic_store_n(&(target), value, __ATOMIC_RELAXED);                                                         \
        atomic_signal_fence(memory_order_seq_cst);                                                                    \
    } while (0)

typedef unsigned __int128 u128;

/* Names a limit and a key together. */
typedef struct {
    uint64_t low, high;
} Id;

typedef struct {
    Id id;
    int64_t period, amount, capacity, leaky_burst, slots, span, phase;
    const int64_t *edges; /* A calendar's, which the Python limit keeps alive. */
    int64_t edge_count;
    int kernel;
    int index; /* Among the limits of its fast path. */
    bool leased, from_first;
    int64_t last_edge; /* The index that was last searched for, or 0. Any thread may replace it. It saves 15 ns. */
} Limit;

/* A ledger entry. `before` is the running total of the entries before it, and may wrap. */
typedef struct {
    int64_t expiry;
    uint64_t before;
} Entry;

/* The fields mean what those of Cell in _core/engine.py do. */
typedef struct {
    Id id;
    int64_t at, expires, blocked_until, inexact_until;
    union {
        struct {
            uint64_t low, high;
        } level;
        struct {
            int64_t previous, current;
        } counts;
        /* The newest entry is {expires, before}, so a fixed window needs no ring. */
        struct {
            uint64_t before, total;
        } newest;
    };
    uint64_t ring; /* Older ledger entries: an offset from Visit.base, or 0. */
    uint32_t head, length;
    uint32_t generation, clock;
    uint32_t next; /* The table's to use. */
    uint16_t order; /* The ring has room for 1 << order entries. */
    uint16_t kernel;
} Cell;

_Static_assert(sizeof(Cell) == 96, "the size of a cell is part of the shm format");

/* One limit's part in a visit: a Call and a Result of _core/messages.py in one. */
typedef struct {
    const Limit *limit;
    void *key; /* The caller's to use. */
    Id id;
    int64_t cost, overdraft, max_delay, duration;
    Cell *cell;
    int64_t remaining, wait, reset, delay, blocked_for, used;
    int64_t stamp, generation; /* A receipt: that of the call on the way in, and of the result on the way out. */
    bool degraded, merged; /* The second is set only in a degraded refusal. */
} Row;

typedef struct {
    void *table;
    uintptr_t base;
    Row *rows;
    int count;
    uint32_t clock; /* 0 for the real clock, which the table reads once it holds its locks. */
    int64_t now;
    unsigned shortages; /* What the table ran out of. */
} Visit;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE bool same_id(Id a, Id b) { return !((a.low ^ b.low) | (a.high ^ b.high)); }

/* Division of 128 bits is a library call, and ordinary rates never need it. */
INLINE int64_t divide(u128 top, int64_t bottom)
{
    return (int64_t)(RARELY(top >> 64) ? top / (uint64_t)bottom : (uint64_t)top / (uint64_t)bottom);
}

INLINE int64_t divide_up(u128 top, int64_t bottom) { return divide(top + (uint64_t)bottom - 1, bottom); }
INLINE u128 times(int64_t a, int64_t b) { return (u128)(uint64_t)a * (uint64_t)b; }

#endif
