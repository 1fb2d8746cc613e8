/* Converts stages to devices' tasks and back. Devices do raw deflate, so gzip's framing is here. */
#include "devices.h"

enum kind task_kind(const struct step *step)
{
    if (step->op != STAGE || step->options.is_ieee || step->options.level)
        return CPU_ONLY;
    enum kind kind = step->stage->kind;
    return kind == GZIP ? DEFLATE : kind == GUNZIP ? INFLATE : kind;
}

/* Room for a stage's output. If it is too little, the CPU runs the stage and grows the buffer. */
static size_t likely_size(enum kind kind, size_t size)
{
    if (kind == INFLATE || kind == UNZSTD)
        return 16 * size + 65536;
    if (kind == DEFLATE || kind == ZSTD)
        return size + size / 8 + 1024;
    return size + (kind == CRC ? CRC_BYTES : kind == ENCRYPT ? NONCE_BYTES + TAG_BYTES : 0);
}

bool task_fill(struct task *task, struct job *job)
{
    struct work *work = &job->work;
    enum kind first = job->step->stage->kind;
    *task = (struct task){.count = task->count, .in = work->in};
    task->is_narrow_window = work->options->is_narrow_window;
    size_t size = work->in.size, head = first == GZIP ? GZIP_HEAD_BYTES : 0;
    for (unsigned i = 0; i < task->count; i++) {
        enum kind kind = task->kinds[i] = task_kind(job->step + i);
        size = min(likely_size(kind, size), work->out->limit);
        if ((kind == ENCRYPT || kind == DECRYPT) &&
            !keyring_get(work->keys, work->tenant, job->step[i].options.key, &task->keys[i], NULL))
            return false;
    }
    if (first == ENCRYPT)
        process_next_nonce(task->nonce);
    if (first == GUNZIP) {
        if (!gzip_take_head(&task->in, NULL) || task->in.size <= GZIP_TAIL_BYTES)
            return false;
        task->in.size -= GZIP_TAIL_BYTES;
        size = gzip_likely_size(work->in);
    }
    if (!work_make_room(work, head + size)) {
        job->error.status = work->out->status = MANXFLOW_OK;
        return false;
    }
    task->out = work->out->data + work->out->size + head;
    task->room = min(size, work_room(work) - min(work_room(work), head));
    return task->in.size && task->room;
}

bool task_apply(const struct task *task, struct job *job)
{
    struct work *work = &job->work;
    enum kind first = job->step->stage->kind;
    if (task->produced > task->room)
        return false;
    /* Bytes follow the stream. The CPU runs the stage again, and reports them. */
    if (first == INFLATE && task->consumed && task->consumed != task->in.size)
        return false;
    /* If the device stopped early, there are more gzip members, whose checksum may even match. */
    if (first == GUNZIP && (task->consumed != task->in.size ||
                            !gzip_tail_matches(task->in.data + task->in.size,
                                               (struct span){task->out, task->produced})))
        return false;
    if (first == GZIP)
        gzip_add_head(work->out);
    work->out->size += task->produced;
    if (first == GZIP)
        gzip_add_tail(work->out, work->in);
    job->step += task->count - 1;
    return true;
}
