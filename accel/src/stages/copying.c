/* Stages that pass over the bytes once: copy, CRC and base64. */
#include <isa-l/crc.h>

#include "stage.h"

bool run_copy(struct work *work)
{
    buffer_add(work->out, work->in.data, work->in.size);
    return true;
}

uint32_t crc_of(struct span data, bool is_ieee)
{
    return is_ieee ? crc32_gzip_refl(0, data.data, data.size)
                   : ~crc32_iscsi((uint8_t *)data.data, (int)data.size, ~0u);
}

bool run_crc(struct work *work)
{
    uint8_t *out = buffer_extend(work->out, work->in.size + CRC_BYTES);
    if (out) {
        memcpy(out, work->in.data, work->in.size);
        store32(out + work->in.size, crc_of(work->in, work->options->is_ieee));
    }
    return true;
}

bool run_check_crc(struct work *work)
{
    if (work->in.size < CRC_BYTES)
        return refuse(work->error, MANXFLOW_CORRUPT, "%zu bytes cannot hold a CRC", work->in.size);
    work_narrow(work, 0, CRC_BYTES);
    return load32(work->in.data + work->in.size) == crc_of(work->in, work->options->is_ieee) ||
           refuse(work->error, MANXFLOW_CORRUPT, "the data does not match its CRC");
}

bool run_base64(struct work *work)
{
    base64_add(work->out, work->in);
    return true;
}

bool run_unbase64(struct work *work)
{
    return base64_read(work->in, work->out, work->error);
}
