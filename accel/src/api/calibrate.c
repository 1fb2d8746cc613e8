/* Finds the size below which a stage takes less time than handing it to another thread. */
#include "api.h"
#include "stages/sample.h"

#define ROUNDS 9
#define SAMPLE_BYTES 16384
/* Bounds on the measured hand-off, so that a busy moment at start-up cannot skew it for good. */
#define SHORTEST_NS 2000
#define LONGEST_NS 50000

struct ping_pong {
    sem_t ping, pong;
};

static void *echo(void *argument)
{
    struct ping_pong *ping_pong = argument;
    for (int round = 0; round < ROUNDS; round++) {
        semaphore_wait(&ping_pong->ping);
        sem_post(&ping_pong->pong);
    }
    return NULL;
}

static int ascending(const void *one, const void *other)
{
    uint64_t first = *(const uint64_t *)one, second = *(const uint64_t *)other;
    return (first > second) - (first < second);
}

static uint64_t measure_hand_off(void)
{
    struct ping_pong ping_pong;
    sem_init(&ping_pong.ping, 0, 0);
    sem_init(&ping_pong.pong, 0, 0);
    pthread_t thread;
    if (!thread_start(&thread, "flow-measure", echo, &ping_pong))
        return LONGEST_NS;
    uint64_t times[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        uint64_t start = now_ns();
        sem_post(&ping_pong.ping);
        semaphore_wait(&ping_pong.pong);
        times[round] = now_ns() - start;
    }
    pthread_join(thread, NULL);
    qsort(times, ROUNDS, sizeof(*times), ascending);
    return times[ROUNDS / 2] < SHORTEST_NS ? SHORTEST_NS : min(times[ROUNDS / 2], LONGEST_NS);
}

void calibrate(manxflow *flow)
{
    static const enum kind typical[ENGINES] = {
        [CIPHER] = DECRYPT,     [COMPRESSOR] = DEFLATE, [EXPANDER] = INFLATE,
        [FORMATTER] = CPU_ONLY, [MOVER] = CRC,
    };
    bool is_measured = flow->settings.inline_bytes == MEASURED;
    flow->hand_off_ns = is_measured ? measure_hand_off() : 0;
    for (enum engine engine = 0; engine < ENGINES; engine++) {
        struct sample *sample = is_measured ? sample_new(typical[engine], SAMPLE_BYTES) : NULL;
        flow->inline_bytes[engine] =
            sample        ? 1 + flow->hand_off_ns * sample->in.size / (sample_cpu_ns(sample) + 1)
            : is_measured ? SAMPLE_BYTES
                          : flow->settings.inline_bytes;
        sample_free(sample);
    }
}
