/* DSA, through one of idxd's user work queues. It has run only against an emulation. */
#include <accel-config/libaccel_config.h>
#include <errno.h>
#include <fcntl.h>
#include <immintrin.h>
#include <limits.h>
#include <linux/idxd.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver.h"

#define PORTAL_BYTES 4096
#define ENQUEUE_ATTEMPTS 16
#define OWN_PREFIX "manx"

/* A task longer than the queue's largest transfer goes a piece at a time. */
struct transfer {
    struct dsa_hw_desc descriptor;
    struct dsa_completion_record record;
    size_t done, size;
} __attribute__((aligned(64)));

struct dsa {
    struct transfer transfers[SLOTS];
    int file;
    void *portal; /* NULL if descriptors go by write(). */
    bool is_dedicated, blocks_on_fault;
    size_t max_transfer;
    /* A dedicated queue does not say when it is full; it loses the descriptor. */
    uint64_t size, occupancy;
};

static bool is_wanted(struct accfg_wq *queue, const char *wanted)
{
    const char *name = accfg_wq_get_type_name(queue) ?: "";
    if (accfg_wq_get_state(queue) != ACCFG_WQ_ENABLED || accfg_wq_get_type(queue) != ACCFG_WQT_USER)
        return false;
    if (wanted)
        return !strcmp(wanted, accfg_wq_get_devname(queue)) || !strcmp(wanted, name);
    /* To open another program's dedicated queue would lock that program out. */
    return accfg_wq_get_mode(queue) == ACCFG_WQ_SHARED ||
           !strncmp(name, OWN_PREFIX, strlen(OWN_PREFIX));
}

static bool open_queue(struct dsa *dsa, struct accfg_wq *queue, struct device_info *info)
{
    char path[PATH_MAX];
    const char *name = accfg_wq_get_devname(queue);
    if ((errno = -accfg_wq_get_user_dev_path(queue, path, sizeof(path))) ||
        (dsa->file = open(path, O_RDWR | O_CLOEXEC)) < 0) {
        EXPLAIN(info, "cannot open the work queue %s: %m", name);
        return false;
    }
    /* Most devices let only CAP_SYS_RAWIO map the portal. */
    dsa->portal = mmap(NULL, PORTAL_BYTES, PROT_WRITE, MAP_SHARED | MAP_POPULATE, dsa->file, 0);
    if (dsa->portal == MAP_FAILED)
        dsa->portal = NULL;
    dsa->is_dedicated = accfg_wq_get_mode(queue) == ACCFG_WQ_DEDICATED;
    dsa->blocks_on_fault = accfg_wq_get_block_on_fault(queue) > 0;
    dsa->max_transfer = min(accfg_wq_get_max_transfer_size(queue) ?: 2 << 20, 1 << 30);
    dsa->size = accfg_wq_get_size(queue);
    info->kinds = 1u << COPY | 1u << CRC | 1u << CHECK_CRC;
    info->is_hardware = true;
    EXPLAIN(info, "%s, %s, by %s", name, dsa->is_dedicated ? "dedicated" : "shared",
            dsa->portal ? "its portal" : "write()");
    return true;
}

/* A queue on this CPU's node is tried first. */
static bool find_queue(struct dsa *dsa, struct accfg_ctx *context, const char *wanted,
                       struct device_info *info)
{
    unsigned node = 0;
    getcpu(NULL, &node);
    for (int is_far = 0; is_far <= 1; is_far++)
        for (struct accfg_device *device = accfg_device_get_first(context); device;
             device = accfg_device_get_next(device)) {
            if (accfg_device_get_type(device) != ACCFG_DEVICE_DSA ||
                (accfg_device_get_numa_node(device) != (int)node) != is_far)
                continue;
            for (struct accfg_wq *queue = accfg_wq_get_first(device); queue;
                 queue = accfg_wq_get_next(queue))
                if (is_wanted(queue, wanted) && open_queue(dsa, queue, info))
                    return true;
        }
    return false;
}

static void *open_dsa(const struct settings *settings, struct device_info *info)
{
    if (access("/sys/bus/dsa/devices", F_OK)) {
        EXPLAIN(info, "this machine has none, or idxd is not loaded");
        return NULL;
    }
    EXPLAIN(info, "no enabled user work queue is %s; see `manx flow setup`",
            settings->dsa_queue ? "the one that dsa_queue= names" : "shared or named manx");
    struct accfg_ctx *context = NULL;
    struct dsa *dsa = aligned_alloc(_Alignof(struct dsa), sizeof(*dsa));
    bool is_open = dsa && !accfg_new(&context) &&
                   find_queue(memset(dsa, 0, sizeof(*dsa)), context, settings->dsa_queue, info);
    if (context)
        accfg_unref(context);
    if (!is_open)
        free(dsa);
    return is_open ? dsa : NULL;
}

__attribute__((target("movdir64b,enqcmd"))) static enum outcome
enqueue(struct dsa *dsa, const struct dsa_hw_desc *descriptor)
{
    if (dsa->is_dedicated && dsa->occupancy == dsa->size)
        return FULL;
    if (!dsa->portal) {
        ssize_t written = write(dsa->file, descriptor, sizeof(*descriptor));
        return written == sizeof(*descriptor)   ? UNDER_WAY
               : written < 0 && errno != EAGAIN ? BROKEN
                                                : FULL;
    }
    /* Neither instruction waits for earlier stores, which the device must see. */
    _mm_sfence();
    if (dsa->is_dedicated) {
        _movdir64b(dsa->portal, descriptor);
        return UNDER_WAY;
    }
    for (int attempt = 0; attempt < ENQUEUE_ATTEMPTS; attempt++, _mm_pause())
        if (!_enqcmd(dsa->portal, descriptor))
            return UNDER_WAY;
    return FULL;
}

/* With no flags to say otherwise, the device inverts a seed and a result as CRC-32C does. */
static enum outcome submit(struct dsa *dsa, struct transfer *transfer, const struct task *task,
                           uint32_t crc)
{
    memset(&transfer->record, 0, sizeof(transfer->record));
    transfer->descriptor = (struct dsa_hw_desc){
        .opcode = task->kinds[0] == COPY ? DSA_OPCODE_MEMMOVE : DSA_OPCODE_COPY_CRC,
        /* The next stage reads the output, so it is left in the cache. */
        .flags = IDXD_OP_FLAG_CRAV | IDXD_OP_FLAG_RCR | IDXD_OP_FLAG_CC |
                 (dsa->blocks_on_fault ? IDXD_OP_FLAG_BOF : 0),
        .completion_addr = (uintptr_t)&transfer->record,
        .src_addr = (uintptr_t)(task->in.data + transfer->done),
        .dst_addr = (uintptr_t)(task->out + transfer->done),
        .xfer_size = (uint32_t)min(transfer->size - transfer->done, dsa->max_transfer),
    };
    transfer->descriptor.crc_seed = crc;
    enum outcome outcome = enqueue(dsa, &transfer->descriptor);
    dsa->occupancy += outcome == UNDER_WAY;
    return outcome;
}

static enum outcome start(void *device, unsigned slot, struct task *task)
{
    struct dsa *dsa = device;
    size_t removed = task->kinds[0] == CHECK_CRC ? CRC_BYTES : 0;
    task->produced = task->in.size - removed + (task->kinds[0] == CRC ? CRC_BYTES : 0);
    if (task->in.size <= removed || task->produced > task->room)
        return DECLINED;
    dsa->transfers[slot].done = 0;
    dsa->transfers[slot].size = task->in.size - removed;
    return submit(dsa, &dsa->transfers[slot], task, 0);
}

static enum outcome poll_slot(void *device, unsigned slot, struct task *task)
{
    struct dsa *dsa = device;
    struct transfer *transfer = &dsa->transfers[slot];
    uint8_t status =
        __atomic_load_n(&transfer->record.status, __ATOMIC_ACQUIRE) & DSA_COMP_STATUS_MASK;
    if (status == DSA_COMP_NONE)
        return UNDER_WAY;
    dsa->occupancy--;
    if (status != DSA_COMP_SUCCESS)
        return status == DSA_COMP_PAGE_FAULT_NOBOF || status == DSA_COMP_PAGE_FAULT_IR ? FAULTED
                                                                                       : BROKEN;
    uint32_t crc = task->kinds[0] == COPY ? 0 : (uint32_t)transfer->record.crc_val;
    if ((transfer->done += transfer->descriptor.xfer_size) < transfer->size)
        return submit(dsa, transfer, task, crc);
    if (task->kinds[0] == CRC)
        store32(task->out + transfer->size, crc);
    return task->kinds[0] == CHECK_CRC && load32(task->in.data + transfer->size) != crc ? DECLINED
                                                                                        : DONE;
}

static void close_dsa(void *device)
{
    struct dsa *dsa = device;
    if (dsa->portal)
        munmap(dsa->portal, PORTAL_BYTES);
    close(dsa->file);
    free(dsa);
}

const struct driver dsa_driver = {
    .version = DRIVER_VERSION,
    .max_fused = 1,
    .open = open_dsa,
    .start = start,
    .poll = poll_slot,
    .close = close_dsa,
};
