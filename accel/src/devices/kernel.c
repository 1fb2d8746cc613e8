/* manx_flow.ko, which runs several stages for one submission. */
#include <fcntl.h>
#include <liburing.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "driver.h"
#include "manx_flow.h"

#define DEVICE "/dev/manx_flow"
#define KEPT_CHAINS 64
#define IDLE_MS 100

_Static_assert((int)COPY == MANX_FLOW_COPY && (int)DECRYPT == MANX_FLOW_DECRYPT,
               "kinds are the module's ops");

struct kernel {
    int file;
    struct io_uring ring;
    _Atomic uint32_t finished; /* A bit for each slot whose result has been read. */
    int results[SLOTS];
    unsigned oldest;
    struct {
        struct manx_flow_chain wanted;
        int number;
    } chains[KEPT_CHAINS];
};

static void *open_kernel(const struct settings *settings, struct device_info *info)
{
    (void)settings;
    struct manx_flow_info module;
    struct kernel *kernel = calloc(1, sizeof(*kernel));
    int file = kernel ? open(DEVICE, O_RDWR | O_CLOEXEC) : -1;
    if (file < 0 || ioctl(file, MANX_FLOW_GET_INFO, &module)) {
        EXPLAIN(info, "cannot open " DEVICE ": %m%s", errno == ENOENT ? "; load manx_flow" : "");
    } else if ((errno = -io_uring_queue_init(SLOTS, &kernel->ring, IORING_SETUP_SQE128))) {
        EXPLAIN(info, "cannot use io_uring: %m");
    } else {
        kernel->file = file;
        info->kinds = module.ops & ((1u << GZIP) - 1);
        info->is_hardware = module.hardware_ops;
        EXPLAIN(info, "manx_flow, with %s, %s, %s, %s and %s", module.drivers[COPY],
                *module.drivers[CRC] ? module.drivers[CRC] : "no crc32c",
                *module.drivers[DEFLATE] ? module.drivers[DEFLATE] : "no deflate",
                *module.drivers[ZSTD] ? module.drivers[ZSTD] : "no zstd",
                *module.drivers[ENCRYPT] ? module.drivers[ENCRYPT] : "no gcm(aes)");
        return kernel;
    }
    if (file >= 0)
        close(file);
    free(kernel);
    return NULL;
}

static int chain_for(struct kernel *kernel, const struct task *task)
{
    struct manx_flow_chain wanted = {.abi = MANX_FLOW_ABI, .count = task->count};
    for (unsigned i = 0; i < task->count; i++) {
        wanted.stages[i].op = task->kinds[i];
        if (task->kinds[i] == ENCRYPT || task->kinds[i] == DECRYPT)
            memcpy(wanted.stages[i].key, task->keys[i].bytes,
                   wanted.stages[i].key_size = task->keys[i].size);
    }
    unsigned index = 0;
    while (index < KEPT_CHAINS && (kernel->chains[index].number <= 0 ||
                                   memcmp(&kernel->chains[index].wanted, &wanted, sizeof(wanted))))
        index++;
    if (index == KEPT_CHAINS) {
        index = kernel->oldest++ % KEPT_CHAINS;
        if (kernel->chains[index].number > 0)
            ioctl(kernel->file, MANX_FLOW_FORGET, kernel->chains[index].number);
        kernel->chains[index].wanted = wanted;
        kernel->chains[index].number = ioctl(kernel->file, MANX_FLOW_DEFINE, &wanted);
    }
    explicit_bzero(&wanted, sizeof(wanted));
    return kernel->chains[index].number;
}

static enum outcome start(void *device, unsigned slot, struct task *task)
{
    struct kernel *kernel = device;
    bool is_codec = task->kinds[0] >= DEFLATE && task->kinds[0] <= UNZSTD;
    if (task->in.size > (is_codec ? MANX_FLOW_MAX_CODEC_BYTES : MANX_FLOW_MAX_BYTES))
        return DECLINED;
    int chain = chain_for(kernel, task);
    struct io_uring_sqe *entry = chain > 0 ? io_uring_get_sqe(&kernel->ring) : NULL;
    if (!entry)
        return BROKEN;
    struct manx_flow_run run = {
        MANX_FLOW_ABI,        (uint32_t)chain,         (uintptr_t)task->in.data,
        (uintptr_t)task->out, (uint32_t)task->in.size, (uint32_t)task->room};
    uint8_t *bytes = (uint8_t *)entry;
    memset(bytes, 0, 2 * sizeof(*entry));
    entry->opcode = IORING_OP_URING_CMD;
    entry->fd = kernel->file;
    entry->cmd_op = MANX_FLOW_RUN;
    entry->user_data = slot;
    memcpy(bytes + offsetof(struct io_uring_sqe, cmd), &run, sizeof(run));
    io_uring_submit(&kernel->ring);
    return UNDER_WAY;
}

static enum outcome poll_slot(void *device, unsigned slot, struct task *task)
{
    struct kernel *kernel = device;
    /* A submission that the kernel had no memory for is still in the ring. */
    if (io_uring_sq_ready(&kernel->ring))
        io_uring_submit(&kernel->ring);
    for (struct io_uring_cqe *done; !io_uring_peek_cqe(&kernel->ring, &done);) {
        kernel->results[done->user_data] = done->res;
        kernel->finished |= 1u << done->user_data;
        io_uring_cqe_seen(&kernel->ring, done);
    }
    if (!(kernel->finished & 1u << slot))
        return UNDER_WAY;
    kernel->finished &= ~(1u << slot);
    int result = kernel->results[slot];
    task->produced = (size_t)result;
    if (result == -EBADMSG || result == -EMSGSIZE || result == -ENODATA)
        return DECLINED;
    return result >= 0 ? DONE : result == -EBUSY ? FULL : result == -EFAULT ? FAULTED : BROKEN;
}

static void idle(void *device)
{
    struct kernel *kernel = device;
    if (!kernel->finished)
        poll(&(struct pollfd){kernel->ring.ring_fd, POLLIN, 0}, 1, IDLE_MS);
}

static void close_kernel(void *device)
{
    struct kernel *kernel = device;
    io_uring_queue_exit(&kernel->ring);
    close(kernel->file);
    free_wiped(kernel, sizeof(*kernel));
}

const struct driver kernel_driver = {
    .version = DRIVER_VERSION,
    .max_fused = MANX_FLOW_MAX_STAGES,
    .open = open_kernel,
    .start = start,
    .poll = poll_slot,
    .idle = idle,
    .close = close_kernel,
};
