/* IAA, through QPL. It has run only on QPL's software path. */
#include <glob.h>
#include <qpl/qpl.h>
#include <unistd.h>

#include "devices/driver.h"

struct iaa {
    qpl_path_t path;
    uint32_t job_size;
    qpl_job *jobs[SLOTS]; /* Each is large, so it is made when its slot is first used. */
};

static qpl_status make_job(struct iaa *iaa, unsigned slot)
{
    if (iaa->jobs[slot])
        return QPL_STS_OK;
    qpl_job *job = calloc(1, iaa->job_size);
    qpl_status status = job ? qpl_init_job(iaa->path, job) : QPL_STS_NO_MEM_ERR;
    if (status)
        free(job);
    else
        iaa->jobs[slot] = job;
    return status;
}

static bool has_device(void)
{
    glob_t found;
    bool is_found = !glob("/dev/iax/wq*", 0, NULL, &found);
    globfree(&found);
    return is_found;
}

static void *open_iaa(const struct settings *settings, struct device_info *info)
{
    /* QPL opens its queues once, and a queue does not survive a fork. */
    static _Atomic pid_t opener;
    info->is_hardware = !settings->is_iaa_emulated;
    if (info->is_hardware && (!has_device() || (opener && opener != getpid()))) {
        EXPLAIN(info, "%s",
                opener ? "QPL cannot open its queues again after a fork"
                       : "there is no work queue in /dev/iax; see `manx flow setup`");
        return NULL;
    }
    struct iaa *iaa = calloc(1, sizeof(*iaa));
    qpl_status status = QPL_STS_NO_MEM_ERR;
    if (iaa) {
        iaa->path = info->is_hardware ? qpl_path_hardware : qpl_path_software;
        opener = info->is_hardware ? getpid() : opener;
        status = qpl_get_job_size(iaa->path, &iaa->job_size) ?: make_job(iaa, 0);
    }
    if (status) {
        EXPLAIN(info, "QPL could not start, with status %d", status);
        free(iaa);
        return NULL;
    }
    info->kinds = 1u << DEFLATE | 1u << INFLATE;
    EXPLAIN(info, "QPL %s, on its %s path", qpl_get_library_version(),
            info->is_hardware ? "hardware" : "software");
    return iaa;
}

static enum outcome outcome_of(qpl_status status)
{
    if (status == QPL_STS_QUEUES_ARE_BUSY_ERR)
        return FULL;
    if (status == QPL_STS_INTL_PAGE_FAULT || status == QPL_STS_INTL_W_PAGE_FAULT ||
        status == QPL_STS_INTL_TRANSLATION_PAGE_FAULT)
        return FAULTED;
    /* QPL's statuses below that base are errors in sizes or in the data. */
    return status < QPL_OPERATION_STATUS_BASE ? DECLINED : BROKEN;
}

static enum outcome start(void *device, unsigned slot, struct task *task)
{
    struct iaa *iaa = device;
    bool is_deflate = task->kinds[0] == DEFLATE;
    /* IAA's window is 4 KB, so it cannot inflate ordinary deflate, whose window is 32 KB. */
    if (!is_deflate && !task->is_narrow_window)
        return DECLINED;
    if (make_job(iaa, slot))
        return BROKEN;
    qpl_job *job = iaa->jobs[slot];
    job->op = is_deflate ? qpl_op_compress : qpl_op_decompress;
    job->level = qpl_default_level;
    job->flags = QPL_FLAG_FIRST | QPL_FLAG_LAST |
                 (is_deflate ? QPL_FLAG_DYNAMIC_HUFFMAN | QPL_FLAG_OMIT_VERIFY : 0);
    job->decomp_end_processing = qpl_stop_and_check_for_bfinal_eob;
    job->next_in_ptr = (uint8_t *)task->in.data;
    job->available_in = (uint32_t)task->in.size;
    job->next_out_ptr = task->out;
    job->available_out = (uint32_t)task->room;
    job->total_in = job->total_out = 0;
    qpl_status status = qpl_submit_job(job);
    return status ? outcome_of(status) : UNDER_WAY;
}

static enum outcome poll_slot(void *device, unsigned slot, struct task *task)
{
    qpl_job *job = ((struct iaa *)device)->jobs[slot];
    qpl_status status = qpl_check_job(job);
    if (status)
        return status == QPL_STS_BEING_PROCESSED ? UNDER_WAY : outcome_of(status);
    task->produced = job->total_out;
    task->consumed = job->total_in;
    return DONE;
}

static void close_iaa(void *device)
{
    struct iaa *iaa = device;
    for (unsigned slot = 0; slot < SLOTS; slot++) {
        if (!iaa->jobs[slot])
            continue;
        qpl_fini_job(iaa->jobs[slot]);
        free_wiped(iaa->jobs[slot], iaa->job_size);
    }
    free(iaa);
}

const struct driver manxflow_driver = {
    .version = DRIVER_VERSION,
    .max_fused = 1,
    .open = open_iaa,
    .start = start,
    .poll = poll_slot,
    .close = close_iaa,
};
