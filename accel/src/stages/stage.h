/* Stages, as the CPU does them. They know nothing of jobs, queues or devices. */
#pragma once

#include "base/keys.h"
#include "kinds.h"
#include "message/protobuf.h"

#define DEFAULT_KEY "default"
#define GZIP_HEAD_BYTES 10
#define GZIP_TAIL_BYTES 8

enum engine { CIPHER, COMPRESSOR, EXPANDER, FORMATTER, MOVER, ENGINES };
#define ENGINE_NAMES "cipher", "compressor", "expander", "formatter", "mover"

/* What the data may be, as a set of two bits. SAME is for a stage that gives what it took. */
enum shape { SAME, BYTES, MESSAGE, EITHER };

enum format { JSON, PROTOBUF, HTTP };

/* A step's options and arguments, parsed. */
struct options {
    const char *field, *by, *flag, *key, *to, *method, *schema, *type_name; /* Or NULL. */
    const struct pb_type *type;
    unsigned on, is_ieee, is_narrow_window, format;
    uint64_t level, port, timeout_ms; /* The first two are 0 unless given. */
    const char **arguments;
    size_t argument_count;
    struct buffer values; /* For `set`: each argument's value, one after another. */
};

struct rpc {
    uint32_t answered_call; /* The call that came in. */
    uint32_t awaited_call;  /* The call that went out, or 0. */
    char method[MAX_NAME + 1];
};

/* Codecs' state and buffers, which a thread reuses. Each part is made on its first use. */
struct scratch {
    uint64_t owner;
    struct cipher *cipher;
    struct deflater *deflater;
    struct inflate_state *inflater;
    struct ZSTD_CCtx_s *zstd;
    struct ZSTD_DCtx_s *unzstd;
    struct json_reader *json;
    struct buffer padded, records, between;
};

/* This thread's scratch. It is wiped first if it was last used for another owner (a tenant). */
struct scratch *scratch_for(uint64_t owner);
void scratch_clear_own(void);
void cipher_clear(struct scratch *scratch);
void deflate_clear(struct scratch *scratch);
void zstd_clear(struct scratch *scratch);

struct work {
    struct span in;
    bool is_padded; /* BUFFER_PADDING bytes after `in` may be read. */
    /* A stage adds its result to `out`, or else narrows `in` to its result and sets this. */
    bool is_narrowed;
    struct buffer *out;
    const struct options *options;
    struct scratch *scratch;
    const struct keyring *keys;
    uint32_t tenant;
    struct rpc *rpc;
    manxflow_error *error;
};

typedef bool stage_run(struct work *work);
typedef bool stage_prepare(struct options *options, manxflow_error *error);

struct stage {
    const char *name;
    enum engine engine;
    enum kind kind;
    enum shape takes, gives;
    const char *options; /* The names of its options. NULL if every word is an argument. */
    stage_run *run;
    /* Checks the arguments when the trace is read. A stage without this takes none. */
    stage_prepare *prepare;
};

const struct stage *stage_named(const char *name);
void stage_add_names(struct buffer *out);

/* How much `out` can take, now and within its limit. */
size_t work_room(const struct work *work);
/* Makes room for `wanted` bytes, or for as many as the limit leaves. */
bool work_make_room(struct work *work, size_t wanted);
/* Grows the room after output did not fit. False if the limit has been reached. */
bool work_grow_room(struct work *work);

static inline bool work_narrow(struct work *work, size_t front, size_t back)
{
    work->in = (struct span){work->in.data + front, work->in.size - front - back};
    return work->is_narrowed = true;
}

/* The bytes of a field that holds text or bytes, or is absent. `path` is for the error. */
bool field_bytes(manxflow_value value, const char *path, struct span *bytes, manxflow_error *error);
/* Copies a message to `out`, which must be empty, with `value` at every field of `path`. */
bool field_set(struct span message, const char *path, struct span value, struct buffer *out,
               manxflow_error *error);

uint32_t crc_of(struct span data, bool is_ieee);
void gzip_add_head(struct buffer *out);
/* `plain` is what was compressed. */
void gzip_add_tail(struct buffer *out, struct span plain);
bool gzip_take_head(struct span *rest, manxflow_error *error);
bool gzip_tail_matches(const uint8_t *tail, struct span plain);
/* The size that a gzip stream's trailer claims, or 0 if deflate could not expand so far. */
size_t gzip_likely_size(struct span stream);

stage_run run_encrypt, run_decrypt, run_deflate, run_inflate, run_gzip, run_gunzip, run_zstd;
stage_run run_unzstd, run_copy, run_crc, run_check_crc, run_base64, run_unbase64, run_rpc_call;
stage_run run_rpc_reply, run_rpc_error, run_rpc_read, run_udp_read, run_parse, run_serialize;
stage_run run_convert, run_set, run_drop, run_take, run_wrap;

stage_prepare prepare_deflate, prepare_format, prepare_convert, prepare_set, prepare_paths;
stage_prepare prepare_path;
