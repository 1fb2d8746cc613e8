/*
 * differential SEED ROUNDS LARGEST once|fork SETTING...
 *
 * Puts seeded data through seeded chains of stages, on a flow with these settings and on one with
 * only software. Each must undo what the other did, and both must treat damage alike. Prints the
 * first flow's report: with `fork`, the child's and then the parent's.
 */
#include <sys/wait.h>
#include <unistd.h>

#include "support.h"

#define MAX_CHAIN 4
#define BATCH 12

static const struct pair {
    const char *there[3], *back[3];
    bool is_exact;   /* Every back end gives the same bytes. */
    bool is_guarded; /* It has a checksum or a tag, which detects damage. */
} pairs[] = {
    {{"copy"}, {"copy"}, true, false},
    {{"crc"}, {"check-crc"}, true, true},
    {{"deflate"}, {"inflate"}, false, false},
    {{"deflate", "window=4K"}, {"inflate", "window=4K"}, false, false},
    {{"gzip"}, {"gunzip"}, false, true},
    {{"gzip", "window=4K"}, {"gunzip", "window=4K"}, false, true},
    /* The stream uses a larger window than its decoder is told. */
    {{"gzip"}, {"gunzip", "window=4K"}, false, true},
    {{"zstd"}, {"unzstd"}, false, false},
    {{"encrypt"}, {"decrypt"}, false, true},
    {{"encrypt", "key=short"}, {"decrypt", "key=short"}, false, true},
};

struct side {
    manxflow *flow;
    const manxflow_trace *there, *back;
};

struct piece {
    uint8_t *data;
    size_t size;
};

static struct side tested, software;
static uint64_t state;

static manxflow_result *run(struct side *side, const manxflow_trace *trace, const void *data,
                            size_t size)
{
    manxflow_request request = {.data = data, .size = size, .max_bytes = 32 << 20};
    return manxflow_run(side->flow, trace, &request, NULL);
}

static void expect_undone(struct side *side, const manxflow_result *made, struct piece plain)
{
    EXPECT(!made->status, "%s", made->error);
    manxflow_result *undone = run(side, side->back, made->data, made->size);
    EXPECT(holds(undone, plain.data, plain.size), "%s on %zu bytes: %s",
           manxflow_trace_step(side->back, 0), plain.size, undone->error);
    manxflow_release(undone);
}

static void expect_alike_on_damage(const manxflow_result *made, struct piece plain)
{
    uint8_t *damaged = malloc(2 * made->size + 1);
    size_t size = made->size;
    memcpy(mempcpy(damaged, made->data, size), made->data, size);
    uint32_t how = below(&state, 4);
    if (how < 2)
        damaged[below(&state, size)] ^= (uint8_t)(1 << below(&state, 8));
    else
        size = how == 2 ? below(&state, size) : 2 * size;
    manxflow_result *ours = run(&tested, tested.back, damaged, size);
    manxflow_result *theirs = run(&software, software.back, damaged, size);
    /* QPL does not notice a flipped bit that marks the last block, and the data is still right. */
    bool is_harmless = how < 2 && holds(ours, plain.data, plain.size);
    EXPECT(is_harmless || (ours->status == theirs->status &&
                           (ours->status || holds(ours, theirs->data, theirs->size))),
           "%s, damage %u: `%s` against `%s`", manxflow_trace_step(tested.back, 0), how,
           ours->error, theirs->error);
    manxflow_release(ours);
    manxflow_release(theirs);
    free(damaged);
}

/* Returns the last pair, and whether all are exact. */
static const struct pair *choose_chain(bool *is_exact)
{
    static unsigned serial;
    const char *const *there[MAX_CHAIN + 1] = {0}, *const * back[MAX_CHAIN + 1] = {0};
    const struct pair *pair = NULL;
    size_t length = below(&state, 2) ? 1 : 1 + below(&state, MAX_CHAIN);
    *is_exact = true;
    for (size_t i = 0; i < length; i++) {
        pair = &pairs[length == 1 ? serial % COUNT(pairs) : below(&state, COUNT(pairs))];
        there[i] = pair->there;
        back[length - 1 - i] = pair->back;
        *is_exact &= pair->is_exact;
    }
    char name[32];
    for (struct side *side = &tested; side; side = side == &tested ? &software : NULL) {
        sprintf(name, "there %u", serial);
        side->there = define(side->flow, name, there);
        sprintf(name, "back %u", serial);
        side->back = define(side->flow, name, back);
    }
    serial++;
    return pair;
}

static void do_round(size_t largest)
{
    bool is_exact;
    const struct pair *last = choose_chain(&is_exact);
    struct piece pieces[BATCH];
    for (struct piece *piece = pieces; piece < pieces + BATCH; piece++) {
        piece->size = below(&state, 1 + (largest >> below(&state, 16)));
        fill(&state, piece->data = malloc(piece->size + 1), piece->size);
    }
    for (struct piece *piece = pieces; piece < pieces + BATCH; piece++) {
        manxflow_request request = {piece->data, piece->size, piece, .tenant = below(&state, 2)};
        EXPECT(!manxflow_submit(tested.flow, tested.there, &request, NULL), "refused");
    }
    manxflow_result *results[BATCH];
    for (size_t i = 0; i < BATCH; i++) {
        manxflow_result *result = manxflow_wait(tested.flow, 0, 60000);
        EXPECT(result, "a request was lost");
        results[(struct piece *)result->context - pieces] = result;
    }
    for (size_t i = 0; i < BATCH; i++) {
        manxflow_result *theirs = run(&software, software.there, pieces[i].data, pieces[i].size);
        expect_undone(&software, results[i], pieces[i]);
        expect_undone(&tested, theirs, pieces[i]);
        EXPECT(!is_exact || holds(results[i], theirs->data, theirs->size), "they differ");
        /* What follows a guard that damage has passed may fail in more than one way. */
        if (last->is_guarded && !manxflow_trace_step(tested.back, 1))
            expect_alike_on_damage(theirs, pieces[i]);
        manxflow_release(theirs);
        manxflow_release(results[i]);
        free(pieces[i].data);
    }
}

int main(int count, const char **arguments)
{
    EXPECT(count >= 5, "see the top of its source");
    state = strtoull(arguments[1], NULL, 10);
    int rounds = atoi(arguments[2]), status = 0;
    tested.flow = open_flow(arguments + 5);
    software.flow = open_flow(STEP("backend=software", "inline_bytes=1G"));
    for (int round = 0; round < rounds; round++) {
        if (round == rounds / 2 && !strcmp(arguments[4], "fork") && fork())
            wait(&status);
        do_round(strtoull(arguments[3], NULL, 10));
    }
    char *report = manxflow_report(tested.flow);
    puts(report);
    free(report);
    manxflow_close(tested.flow);
    manxflow_close(software.flow);
    return status != 0;
}
