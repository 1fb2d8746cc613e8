#include "sample.h"

static const struct {
    const char *name;
    enum kind inverse;
    bool is_decoder;
} kinds[KINDS] = {
    [CPU_ONLY] = {"parse", CPU_ONLY, false}, [COPY] = {"copy", COPY, false},
    [CRC] = {"crc", CHECK_CRC, false},       [CHECK_CRC] = {"check-crc", CRC, true},
    [DEFLATE] = {"deflate", INFLATE, false}, [INFLATE] = {"inflate", DEFLATE, true},
    [ZSTD] = {"zstd", UNZSTD, false},        [UNZSTD] = {"unzstd", ZSTD, true},
    [ENCRYPT] = {"encrypt", DECRYPT, false}, [DECRYPT] = {"decrypt", ENCRYPT, true},
    [GZIP] = {"gzip", GUNZIP, false},        [GUNZIP] = {"gunzip", GZIP, true},
};

const char *kind_stage_name(enum kind kind)
{
    return kinds[kind].name;
}

static bool run(struct sample *sample, enum kind kind, struct span in, struct buffer *out,
                struct span *result)
{
    struct options options = {.key = DEFAULT_KEY, .is_narrow_window = true, .format = JSON};
    struct work work = {.in = in, .out = out, .options = &options, .keys = &sample->keys};
    work.scratch = scratch_for(sample->keys.generation);
    out->size = 0;
    bool is_done = stage_named(kinds[kind].name)->run(&work) && !out->status;
    *result = work.is_narrowed ? work.in : buffer_span(out);
    return is_done;
}

/* JSON that compresses about as real messages do. */
static void add_records(struct buffer *out, size_t size)
{
    buffer_add_byte(out, '[');
    for (uint32_t state = 1; out->size + 64 < size && !out->status;) {
        state = state * 1664525 + 1013904223;
        buffer_print(out, "{\"id\":%u,\"name\":\"user %x\",\"active\":true},", state >> 16, state);
    }
    buffer_print(out, "%*d]", (int)(size - out->size - 1), 0);
}

struct sample *sample_new(enum kind kind, size_t size)
{
    struct sample *sample = calloc(1, sizeof(*sample));
    if (!sample)
        return NULL;
    sample->kind = kind;
    sample->plain.limit = sample->in.limit = sample->out.limit = 4 * size;
    sample->key = (struct key){32, "only for measuring"};
    add_records(&sample->plain, size);
    struct span plain = buffer_span(&sample->plain), key = {sample->key.bytes, sample->key.size};
    if (!sample->plain.status && keyring_set(&sample->keys, 0, DEFAULT_KEY, key, NULL) &&
        run(sample, kinds[kind].is_decoder ? kinds[kind].inverse : COPY, plain, &sample->in,
            &plain))
        return sample;
    sample_free(sample);
    return NULL;
}

void sample_free(struct sample *sample)
{
    if (!sample)
        return;
    buffer_free(&sample->plain);
    buffer_free(&sample->in);
    buffer_free(&sample->out);
    keyring_free(&sample->keys);
    free(sample);
}

uint64_t sample_cpu_ns(struct sample *sample)
{
    uint64_t best = UINT64_MAX;
    for (int round = 0; round < 3; round++) {
        uint64_t start = now_ns();
        run(sample, sample->kind, buffer_span(&sample->in), &sample->out, &(struct span){0});
        best = min(best, now_ns() - start);
    }
    return best;
}

bool sample_is_result(struct sample *sample, struct span result)
{
    if (!kinds[sample->kind].is_decoder &&
        !run(sample, kinds[sample->kind].inverse, result, &sample->out, &result))
        return false;
    return result.size == sample->plain.size &&
           !memcmp(result.data, sample->plain.data, result.size);
}
