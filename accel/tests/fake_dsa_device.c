/* The emulated DSA's engine, after the architecture specification. */
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <unistd.h>

#include "fake_dsa.h"
#include "support.h"

#define MAX_ENTRIES 256
/* Faults begin only after the library's self-test, which would otherwise withdraw the device. */
#define SOUND_DESCRIPTORS 60

static struct queue_settings queue;
static struct dsa_hw_desc entries[MAX_ENTRIES];
static _Atomic size_t accepted, finished;
static sem_t has_work;
static pthread_t engine;
static atomic_bool is_stopping;

bool has_trait(const char *word)
{
    return strstr(getenv("FAKE_DSA_TRAITS") ?: "", word);
}

static void check(const struct dsa_hw_desc *given)
{
    const uint32_t needed = IDXD_OP_FLAG_CRAV | IDXD_OP_FLAG_RCR;
    const uint32_t allowed =
        needed | IDXD_OP_FLAG_CC | (queue.blocks_on_fault ? IDXD_OP_FLAG_BOF : 0);
    EXPECT(given->opcode == DSA_OPCODE_MEMMOVE || given->opcode == DSA_OPCODE_COPY_CRC, "%x",
           given->opcode);
    EXPECT((given->flags & needed) == needed && !(given->flags & ~allowed), "%x", given->flags);
    EXPECT(given->xfer_size && given->xfer_size <= queue.max_transfer, "%u", given->xfer_size);
    EXPECT(given->completion_addr % 32 == 0, "the record is not aligned");
    EXPECT(!((struct dsa_completion_record *)given->completion_addr)->status, "it was not cleared");
    EXPECT(!given->pasid && !given->rsvd && !given->priv && !given->int_handle && !given->rsvd1,
           "reserved");
    for (size_t i = given->opcode == DSA_OPCODE_COPY_CRC ? 4 : 0; i < sizeof(given->op_specific);
         i++)
        EXPECT(!given->op_specific[i], "byte %zu is reserved", 40 + i);
    EXPECT(given->src_addr + given->xfer_size <= given->dst_addr ||
               given->dst_addr + given->xfer_size <= given->src_addr,
           "the buffers overlap");
}

bool device_accept(const struct dsa_hw_desc *descriptor)
{
    static uint64_t state, refusals;
    check(descriptor);
    bool is_full = accepted - finished == queue.size;
    EXPECT(!is_full || !queue.is_dedicated, "a full dedicated queue has lost a descriptor");
    /* Other programs fill a shared queue for a while at a time. */
    if (!queue.is_dedicated && accepted > SOUND_DESCRIPTORS && has_trait("busy") &&
        !below(&state, 30))
        refusals = below(&state, 40);
    if (is_full || (refusals && refusals--))
        return false;
    entries[accepted % MAX_ENTRIES] = *descriptor;
    accepted++;
    sem_post(&has_work);
    return true;
}

static uint32_t crc32c(uint32_t seed, const uint8_t *data, size_t size)
{
    uint32_t crc = ~seed;
    while (size--) {
        crc ^= *data++;
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78 : 0);
    }
    return has_trait("wrong-crc") ? crc : ~crc;
}

static void execute(struct dsa_hw_desc given, uint64_t *state)
{
    struct dsa_completion_record *record = (void *)given.completion_addr;
    uint8_t status = DSA_COMP_SUCCESS;
    size_t size = given.xfer_size;
    bool may_fail = finished > SOUND_DESCRIPTORS;
    if (may_fail && has_trait("faults") && !(given.flags & IDXD_OP_FLAG_BOF) && !below(state, 7)) {
        status = DSA_COMP_PAGE_FAULT_NOBOF | (below(state, 2) ? DSA_COMP_STATUS_WRITE : 0);
        record->bytes_completed = size = below(state, size);
        record->fault_addr =
            (status & DSA_COMP_STATUS_WRITE ? given.dst_addr : given.src_addr) + size;
    } else if (may_fail && has_trait("errors") && !below(state, 40)) {
        status = DSA_COMP_HW_ERR1;
        memset((void *)given.dst_addr, 0xee, size);
        size = 0;
    }
    memcpy((void *)given.dst_addr, (void *)given.src_addr, size);
    if (given.opcode == DSA_OPCODE_COPY_CRC)
        record->crc_val = crc32c(given.crc_seed, (void *)given.src_addr, size);
    finished++;
    if (!(may_fail && has_trait("hangs")))
        __atomic_store_n(&record->status, status, __ATOMIC_RELEASE);
}

static void *run_engine(void *unused)
{
    for (uint64_t state = 1; sem_wait(&has_work), !is_stopping;) {
        if (!below(&state, 8))
            usleep(100);
        if (finished < accepted)
            execute(entries[finished % MAX_ENTRIES], &state);
    }
    return unused;
}

void device_start(struct queue_settings settings)
{
    queue = settings;
    accepted = finished = 0;
    is_stopping = false;
    sem_init(&has_work, 0, 0);
    pthread_create(&engine, NULL, run_engine, NULL);
}

void device_stop(void)
{
    EXPECT(finished == accepted, "it was closed with work under way");
    is_stopping = true;
    sem_post(&has_work);
    pthread_join(engine, NULL);
}
