/* manx_flow.ko's interface, for a guest: its refusals and limits, random requests, and an exit. */
#include <fcntl.h>
#include <liburing.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "manx_flow.h"
#include "support.h"

#define BUFFER_BYTES (1 << 20)
#define RING_ENTRIES 512

static struct io_uring ring;
static int device;
static uint8_t *in, *out;

static int define_chain(struct manx_flow_chain chain)
{
    int number = ioctl(device, MANX_FLOW_DEFINE, &chain);
    return number < 0 ? -errno : number;
}

static int define_ops(uint32_t first, uint32_t second)
{
    struct manx_flow_chain chain = {MANX_FLOW_ABI, second ? 2 : 1, {{.op = first}, {.op = second}}};
    for (int i = 0; i < 2; i++)
        chain.stages[i].key_size = chain.stages[i].op >= MANX_FLOW_ENCRYPT ? 16 : 0;
    return define_chain(chain);
}

static struct manx_flow_run run_of(int chain, uint32_t size, uint32_t room)
{
    return (struct manx_flow_run){
        MANX_FLOW_ABI, (uint32_t)chain, (uintptr_t)in, (uintptr_t)out, size, room};
}

static void queue(struct manx_flow_run run)
{
    struct io_uring_sqe *entry = io_uring_get_sqe(&ring);
    io_uring_prep_rw(IORING_OP_URING_CMD, entry, device, NULL, 0, MANX_FLOW_RUN);
    memcpy((uint8_t *)entry + offsetof(struct io_uring_sqe, cmd), &run, sizeof(run));
}

static int collect(void)
{
    struct io_uring_cqe *done;
    io_uring_submit(&ring);
    while (io_uring_wait_cqe(&ring, &done))
        continue;
    int result = done->res;
    io_uring_cqe_seen(&ring, done);
    return result;
}

#define EXPECT_RUN(run, wanted)                                                                    \
    do {                                                                                           \
        queue(run);                                                                                \
        int result = collect();                                                                    \
        EXPECT(result == (wanted), "%d", result);                                                  \
    } while (0)

static void bad_chains_are_refused(void)
{
    EXPECT(define_chain((struct manx_flow_chain){.abi = 2, .count = 1}) == -EPROTO, "version");
    EXPECT(define_chain((struct manx_flow_chain){.abi = 1, .count = 9}) == -EINVAL, "count");
    EXPECT(define_chain((struct manx_flow_chain){1, 1, {{MANX_FLOW_ENCRYPT, 33, ""}}}) == -EINVAL,
           "key");
    EXPECT(define_ops(MANX_FLOW_CRC, 10) == -EINVAL, "op");
    for (int i = 1; i <= MANX_FLOW_MAX_CHAINS; i++)
        EXPECT(define_ops(MANX_FLOW_COPY, 0) == i, "%d", i);
    EXPECT(define_ops(MANX_FLOW_COPY, 0) == -ENOSPC, "limit");
    for (int i = 1; i <= MANX_FLOW_MAX_CHAINS; i++)
        EXPECT(!ioctl(device, MANX_FLOW_FORGET, i), "%m");
    EXPECT_RUN(run_of(1, 10, 10), -ENOENT);
}

static void bad_runs_are_refused(void)
{
    int crc = define_ops(MANX_FLOW_CRC, 0);
    memcpy(in, "123456789", 9);
    EXPECT_RUN(run_of(crc, 9, 13), 13);
    EXPECT(!memcmp(out, "123456789\x83\x92\x06\xe3", 13), "it is not CRC-32C's check value");
    EXPECT_RUN(run_of(crc, 9, 12), -EMSGSIZE);
    EXPECT_RUN(run_of(crc, 0, 12), -ENODATA);
    EXPECT_RUN(run_of(crc, MANX_FLOW_MAX_BYTES + 1, 12), -EMSGSIZE);
    EXPECT_RUN(run_of(define_ops(MANX_FLOW_DEFLATE, 0), MANX_FLOW_MAX_CODEC_BYTES + 1, 999),
               -EMSGSIZE);
    struct manx_flow_run run = run_of(crc, 9, 13);
    run.out = run.in + 8;
    EXPECT_RUN(run, -EINVAL);
    run.out = (uintptr_t) "it cannot be written";
    EXPECT_RUN(run, -EFAULT);
    run.out = 0xffff888000000000;
    EXPECT_RUN(run, -EFAULT);
    run.abi = 0;
    EXPECT_RUN(run, -EPROTO);
}

static void forged_text_is_never_delivered(void)
{
    memset(in, 'x', 100);
    int seal = define_ops(MANX_FLOW_ENCRYPT, 0);
    EXPECT_RUN(run_of(seal, 100, 128), 128);
    uint8_t nonce[12];
    memcpy(nonce, out, sizeof(nonce));
    EXPECT_RUN(run_of(seal, 100, 128), 128);
    EXPECT(memcmp(nonce, out, sizeof(nonce)), "a nonce came twice");
    memcpy(in, out, 128);
    in[127] ^= 1;
    EXPECT_RUN(run_of(define_ops(MANX_FLOW_DECRYPT, 0), 128, 100), -EBADMSG);
    EXPECT(!memmem(out, 100, "xxxx", 4), "it was");
}

/* Runs pile up only if they take longer than pinning their buffers does, which a copy may not. */
static void a_flood_meets_the_limit(void)
{
    const int nonce_and_tag = 28;
    int chain = define_ops(MANX_FLOW_ENCRYPT, 0), refused = 0, count = 12;
    uint8_t *large = calloc(2, MANX_FLOW_MAX_BYTES);
    struct manx_flow_run run =
        run_of(chain, MANX_FLOW_MAX_BYTES - nonce_and_tag, MANX_FLOW_MAX_BYTES);
    run.out = (run.in = (uintptr_t)large) + MANX_FLOW_MAX_BYTES;
    for (int i = 0; i < count; i++)
        queue(run);
    io_uring_submit(&ring);
    ioctl(device, MANX_FLOW_FORGET, chain);
    while (count--) {
        int result = collect();
        EXPECT(result == -EBUSY || result == MANX_FLOW_MAX_BYTES, "%d", result);
        refused += result == -EBUSY;
    }
    EXPECT(refused, "none was refused");
    free(large);
}

/* The last few are left under way. */
static void run_at_random(uint64_t state, int rounds)
{
    for (int round = 0; round <= rounds; round++) {
        int chain = define_ops(1 + below(&state, 9), below(&state, 10));
        uint32_t rooms[8];
        for (size_t i = 0; i < COUNT(rooms); i++) {
            rooms[i] = below(&state, BUFFER_BYTES / 4 >> below(&state, 18));
            struct manx_flow_run run =
                run_of(chain, below(&state, BUFFER_BYTES / 4 >> below(&state, 18)), rooms[i]);
            run.in += below(&state, 8192);
            run.out += below(&state, 8192);
            queue(run);
        }
        io_uring_submit(&ring);
        ioctl(device, MANX_FLOW_FORGET, chain);
        for (size_t i = 0; round < rounds && i < COUNT(rooms); i++) {
            int result = collect();
            EXPECT(result > 0 || result == -EBADMSG || result == -EMSGSIZE || result == -ENODATA,
                   "%d", result);
        }
    }
}

int main(int count, char **arguments)
{
    EXPECT(count == 2, "give it a number of rounds");
    in = malloc(BUFFER_BYTES);
    out = malloc(BUFFER_BYTES);
    fill(&(uint64_t){2}, in, BUFFER_BYTES);
    EXPECT((device = open("/dev/manx_flow", O_RDWR)) >= 0, "%m");
    EXPECT(!io_uring_queue_init(RING_ENTRIES, &ring, 0), "no ring");
    EXPECT_RUN(((struct manx_flow_run){0}), -EINVAL);
    io_uring_queue_exit(&ring);
    EXPECT(!io_uring_queue_init(RING_ENTRIES, &ring, IORING_SETUP_SQE128), "no ring");
    bad_chains_are_refused();
    bad_runs_are_refused();
    forged_text_is_never_delivered();
    a_flood_meets_the_limit();
    run_at_random(1, atoi(arguments[1]));
    struct manx_flow_info info;
    ioctl(device, MANX_FLOW_GET_INFO, &info);
    printf("%llu %llu\n", info.device_stages, info.fallbacks);
    return 0;
}
