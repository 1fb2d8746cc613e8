/* Zstandard, on libzstd. */
#define ZSTD_STATIC_LINKING_ONLY
#include <malloc.h>
#include <zstd.h>
#include <zstd_errors.h>

#include "stage.h"

static void *allocate(void *unused, size_t size)
{
    (void)unused;
    return malloc(size);
}

static void discard(void *unused, void *memory)
{
    (void)unused;
    free_wiped(memory, malloc_usable_size(memory));
}

static const ZSTD_customMem wiped_memory = {allocate, discard, NULL};

void zstd_clear(struct scratch *scratch)
{
    ZSTD_freeCCtx(scratch->zstd);
    ZSTD_freeDCtx(scratch->unzstd);
}

bool run_zstd(struct work *work)
{
    ZSTD_CCtx **context = &work->scratch->zstd;
    size_t room = ZSTD_compressBound(work->in.size);
    if ((!*context && !(*context = ZSTD_createCCtx_advanced(wiped_memory))) ||
        !buffer_reserve(work->out, room))
        return no_memory(work->error);
    ZSTD_CCtx_setParameter(*context, ZSTD_c_compressionLevel, (int)work->options->level);
    ZSTD_CCtx_setParameter(*context, ZSTD_c_checksumFlag, 1);
    size_t size = ZSTD_compress2(*context, work->out->data + work->out->size, room, work->in.data,
                                 work->in.size);
    if (ZSTD_isError(size))
        return refuse(work->error, MANXFLOW_SYSTEM, "libzstd: %s", ZSTD_getErrorName(size));
    work->out->size += size;
    return true;
}

/* In one call libzstd uses the output as its window, so a frame cannot ask for more memory. */
bool run_unzstd(struct work *work)
{
    ZSTD_DCtx **context = &work->scratch->unzstd;
    if (!*context && !(*context = ZSTD_createDCtx_advanced(wiped_memory)))
        return no_memory(work->error);
    unsigned long long claimed = ZSTD_getFrameContentSize(work->in.data, work->in.size);
    bool is_known = claimed < ZSTD_CONTENTSIZE_ERROR;
    if (is_known && claimed > work->out->limit) {
        work->out->status = MANXFLOW_TOO_LARGE;
        return buffer_check(work->out, work->error);
    }
    if (!work_make_room(work, is_known ? claimed : 6 * work->in.size))
        return false;
    size_t size;
    while (ZSTD_getErrorCode(size = ZSTD_decompressDCtx(
                                 *context, work->out->data + work->out->size, work_room(work),
                                 work->in.data, work->in.size)) == ZSTD_error_dstSize_tooSmall)
        if (!work_grow_room(work))
            return false;
    if (!work->in.size || ZSTD_getErrorCode(size) == ZSTD_error_srcSize_wrong)
        return refuse(work->error, MANXFLOW_CORRUPT,
                      "the compressed data is truncated, or has something else after it");
    if (ZSTD_isError(size))
        return refuse(work->error, MANXFLOW_CORRUPT, "it is not sound zstd: %s",
                      ZSTD_getErrorName(size));
    work->out->size += size;
    return true;
}
