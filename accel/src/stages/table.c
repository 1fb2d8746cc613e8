/* Every stage, by name. */
#include "stage.h"

#define DEFLATING "field, flag, level, window, on"
#define TYPED "field, schema, type"

static const struct stage stages[] = {
    {"encrypt", CIPHER, ENCRYPT, BYTES, BYTES, "field, flag, key, on", run_encrypt, NULL},
    {"decrypt", CIPHER, DECRYPT, BYTES, BYTES, "field, key, on", run_decrypt, NULL},
    {"deflate", COMPRESSOR, DEFLATE, BYTES, BYTES, DEFLATING, run_deflate, prepare_deflate},
    {"gzip", COMPRESSOR, GZIP, BYTES, BYTES, DEFLATING, run_gzip, prepare_deflate},
    {"zstd", COMPRESSOR, ZSTD, BYTES, BYTES, "field, flag, level, on", run_zstd, NULL},
    {"inflate", EXPANDER, INFLATE, BYTES, BYTES, "field, window, on", run_inflate, NULL},
    {"gunzip", EXPANDER, GUNZIP, BYTES, BYTES, "field, window, on", run_gunzip, NULL},
    {"unzstd", EXPANDER, UNZSTD, BYTES, BYTES, "field, on", run_unzstd, NULL},
    {"copy", MOVER, COPY, EITHER, SAME, "on", run_copy, NULL},
    {"crc", MOVER, CRC, BYTES, BYTES, "field, kind, on", run_crc, NULL},
    {"check-crc", MOVER, CHECK_CRC, BYTES, BYTES, "field, kind, on", run_check_crc, NULL},
    {"base64", FORMATTER, CPU_ONLY, BYTES, BYTES, "field", run_base64, NULL},
    {"unbase64", FORMATTER, CPU_ONLY, BYTES, BYTES, "field", run_unbase64, NULL},
    {"parse", FORMATTER, CPU_ONLY, BYTES, MESSAGE, TYPED, run_parse, prepare_format},
    {"serialize", FORMATTER, CPU_ONLY, MESSAGE, BYTES, TYPED, run_serialize, prepare_format},
    {"convert", FORMATTER, CPU_ONLY, BYTES, BYTES, TYPED, run_convert, prepare_convert},
    {"set", MOVER, CPU_ONLY, MESSAGE, MESSAGE, NULL, run_set, prepare_set},
    {"drop", MOVER, CPU_ONLY, MESSAGE, MESSAGE, NULL, run_drop, prepare_paths},
    {"take", MOVER, CPU_ONLY, MESSAGE, BYTES, NULL, run_take, prepare_path},
    {"wrap", MOVER, CPU_ONLY, BYTES, MESSAGE, NULL, run_wrap, prepare_path},
    {"rpc-call", MOVER, CPU_ONLY, BYTES, BYTES, "method", run_rpc_call, NULL},
    {"rpc-reply", MOVER, CPU_ONLY, BYTES, BYTES, "", run_rpc_reply, NULL},
    {"rpc-error", MOVER, CPU_ONLY, BYTES, BYTES, "", run_rpc_error, NULL},
    {"rpc-read", MOVER, CPU_ONLY, BYTES, BYTES, "", run_rpc_read, NULL},
    {"udp-read", MOVER, CPU_ONLY, BYTES, BYTES, "port", run_udp_read, NULL},
};

const struct stage *stage_named(const char *name)
{
    for (size_t i = 0; i < COUNT(stages); i++)
        if (!strcmp(stages[i].name, name))
            return &stages[i];
    return NULL;
}

void stage_add_names(struct buffer *out)
{
    for (size_t i = 0; i < COUNT(stages); i++)
        buffer_print(out, "%s%s", i ? ", " : "", stages[i].name);
}
