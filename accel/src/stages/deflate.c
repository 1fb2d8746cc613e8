/* Deflate (RFC 1951) and gzip (RFC 1952), on ISA-L. */
#include <isa-l/igzip_lib.h>

#include "stage.h"

#define HIGHEST_RATIO 1032

enum { HAS_CRC = 2, HAS_EXTRA = 4, HAS_NAME = 8, HAS_COMMENT = 16, RESERVED_FLAGS = 0xe0 };

struct deflater {
    struct isal_zstream stream;
    uint8_t tables[ISAL_DEF_LVL3_DEFAULT];
};

void deflate_clear(struct scratch *scratch)
{
    free_wiped(scratch->deflater, sizeof(*scratch->deflater));
    free_wiped(scratch->inflater, sizeof(*scratch->inflater));
}

bool prepare_deflate(struct options *options, manxflow_error *error)
{
    if (options->argument_count)
        return refuse(error, MANXFLOW_INVALID, "`%s` is not NAME=VALUE", options->arguments[0]);
    return options->level <= ISAL_DEF_MAX_LEVEL ||
           refuse(error, MANXFLOW_INVALID, "level must be from 1 to %d", ISAL_DEF_MAX_LEVEL);
}

bool run_deflate(struct work *work)
{
    struct deflater **deflater = &work->scratch->deflater;
    /* At worst the blocks are stored, with a few bytes of header each. */
    size_t room = work->in.size + work->in.size / 4096 + 512;
    if ((!*deflater && !(*deflater = calloc(1, sizeof(**deflater)))) ||
        !buffer_reserve(work->out, room))
        return no_memory(work->error);
    struct isal_zstream *stream = &(*deflater)->stream;
    isal_deflate_stateless_init(stream);
    stream->level = (uint32_t)work->options->level ?: 1;
    stream->level_buf = (*deflater)->tables;
    stream->level_buf_size = sizeof((*deflater)->tables);
    stream->hist_bits = work->options->is_narrow_window ? 12 : 0;
    stream->end_of_stream = 1;
    stream->next_in = (uint8_t *)work->in.data;
    stream->avail_in = (uint32_t)work->in.size;
    stream->next_out = work->out->data + work->out->size;
    stream->avail_out = (uint32_t)room;
    int code = isal_deflate_stateless(stream);
    work->out->size += stream->total_out;
    return code == COMP_OK || refuse(work->error, MANXFLOW_SYSTEM, "ISA-L gave error %d", code);
}

static bool truncated(manxflow_error *error)
{
    return refuse(error, MANXFLOW_CORRUPT, "the compressed data is truncated");
}

/* Starting again with more room is faster than ISA-L's streaming, which copies its history. */
static bool take_stream(struct work *work, struct span *rest)
{
    struct inflate_state **inflater = &work->scratch->inflater;
    if (!*inflater && !(*inflater = calloc(1, sizeof(**inflater))))
        return no_memory(work->error);
    struct inflate_state *state = *inflater;
    int code;
    do {
        isal_inflate_init(state);
        state->next_in = (uint8_t *)rest->data;
        state->avail_in = (uint32_t)rest->size;
        state->next_out = work->out->data + work->out->size;
        state->avail_out = (uint32_t)work_room(work);
        code = isal_inflate_stateless(state);
        /* ISA-L reports a full output as a bad match, if the literal that it refers to was cut. */
        if (code == ISAL_INVALID_LOOKBACK && !state->avail_out)
            code = ISAL_OUT_OVERFLOW;
    } while (code == ISAL_OUT_OVERFLOW && work_grow_room(work));
    if (code == ISAL_OUT_OVERFLOW)
        return false;
    if (code == ISAL_END_INPUT)
        return truncated(work->error);
    if (code != ISAL_DECOMP_OK)
        return refuse(work->error, MANXFLOW_CORRUPT, "the compressed data is damaged");
    work->out->size += state->total_out;
    *rest = span_after(*rest, rest->size - state->avail_in);
    return true;
}

bool run_inflate(struct work *work)
{
    struct span rest = work->in;
    if (!work_make_room(work, 6 * rest.size) || !take_stream(work, &rest))
        return false;
    return !rest.size || refuse(work->error, MANXFLOW_CORRUPT,
                                "%zu bytes follow the end of the compressed data", rest.size);
}

void gzip_add_head(struct buffer *out)
{
    static const uint8_t head[GZIP_HEAD_BYTES] = {0x1f, 0x8b, 8, [9] = 3};
    buffer_add(out, head, sizeof(head));
}

void gzip_add_tail(struct buffer *out, struct span plain)
{
    uint32_t tail[] = {crc_of(plain, true), (uint32_t)plain.size};
    buffer_add(out, tail, sizeof(tail));
}

bool gzip_tail_matches(const uint8_t *tail, struct span plain)
{
    return load32(tail + 4) == plain.size && load32(tail) == crc_of(plain, true);
}

bool gzip_take_head(struct span *rest, manxflow_error *error)
{
    const uint8_t *head = rest->data;
    if (rest->size >= 4 && (memcmp(head, "\x1f\x8b\x08", 3) || head[3] & RESERVED_FLAGS))
        return refuse(error, MANXFLOW_CORRUPT, "it is not gzip");
    size_t size = GZIP_HEAD_BYTES;
    if (rest->size < size + 2)
        return truncated(error);
    if (head[3] & HAS_EXTRA)
        size += 2 + (size_t)(head[size] | head[size + 1] << 8);
    for (unsigned text = HAS_NAME; text <= HAS_COMMENT; text <<= 1)
        if (head[3] & text && size < rest->size)
            size += strnlen((const char *)head + size, rest->size - size) + 1;
    if (size + 2 > rest->size)
        return truncated(error);
    if (head[3] & HAS_CRC) {
        if ((uint16_t)crc_of((struct span){head, size}, true) != (head[size] | head[size + 1] << 8))
            return refuse(error, MANXFLOW_CORRUPT, "the gzip header is damaged");
        size += 2;
    }
    *rest = span_after(*rest, size);
    return true;
}

size_t gzip_likely_size(struct span stream)
{
    size_t claimed = stream.size < 4 ? 0 : load32(stream.data + stream.size - 4);
    return claimed <= HIGHEST_RATIO * stream.size ? claimed : 0;
}

bool run_gzip(struct work *work)
{
    gzip_add_head(work->out);
    if (!run_deflate(work))
        return false;
    gzip_add_tail(work->out, work->in);
    return true;
}

/* As gzip does, this joins members, and allows zeros after the last. */
bool run_gunzip(struct work *work)
{
    struct span rest = work->in;
    if (!work_make_room(work, gzip_likely_size(rest)))
        return false;
    do {
        size_t start = work->out->size;
        if (!gzip_take_head(&rest, work->error))
            return rest.size < work->in.size &&
                   prefix_error(work->error, "after byte %zu", work->in.size - rest.size);
        if (!take_stream(work, &rest))
            return false;
        if (rest.size < GZIP_TAIL_BYTES)
            return truncated(work->error);
        if (!gzip_tail_matches(rest.data, span_after(buffer_span(work->out), start)))
            return refuse(work->error, MANXFLOW_CORRUPT, "the data does not match its checksum");
        for (rest = span_after(rest, GZIP_TAIL_BYTES); rest.size && !*rest.data;)
            rest = span_after(rest, 1);
    } while (rest.size);
    return true;
}
