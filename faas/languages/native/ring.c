/* Takes calls from the ring and answers them. System calls are raw, to stay clear of blocking.c. */
#include "ring.h"

#include <errno.h>
#include <linux/futex.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdio_ext.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    YIELD_INTERVAL_NS = 10 * 1000,
    CONTENDED_YIELD_NS = 500 * 1000,
    BACK_OFF_WINDOW_NS = 20 * 1000 * 1000,
    SHORTEST_PAUSE_NS = 2 * 1000 * 1000,
    LONGEST_PAUSE_NS = 2000 * 1000 * 1000,
};

static struct ring *ring;
static int bell_fd;
static struct sockaddr_in api, own;
static struct pollfd log_pipes[RING_STREAMS];
static unsigned cursor;
static bool calls_come_quickly;
static uint64_t no_polling_until_ns;
static uint64_t stretch_start_ns;
static __thread bool in_call __attribute__((tls_model("initial-exec")));

static uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static struct slot *current_slot(void)
{
    return &ring->slots[cursor];
}

static char *area_of(const struct slot *slot)
{
    return ring->areas + (size_t)slot->area * ring->area_bytes;
}

/* A process that the function forks must not speak for the handler. */
static void detach_child(void)
{
    ring = NULL;
    in_call = false;
}

/* Installs the filter, and waits until the server has copied its listener. */
static void start_effect_filter(void)
{
    uint32_t filter = ring->filter;
    int listener = effect_filter_install(bell_fd, filter == FILTER_WRITES_AND_READS);
    ring->listener = listener < 0 ? listener : listener + 1;
    syscall(SYS_write, bell_fd, &(uint64_t){1}, sizeof(uint64_t));
    while (ring->filter)
        syscall(SYS_futex, &ring->filter, FUTEX_WAIT, filter, NULL, NULL, 0);
    close(listener);
}

int ring_attach(int memory, int bell, const int logs[RING_STREAMS])
{
    struct stat file;
    if (fstat(memory, &file) != 0)
        return errno;
    ring = mmap(NULL, (size_t)file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    if (ring == MAP_FAILED)
        return errno;
    if (ring->version != RING_VERSION)
        return EPROTO;
    close(memory);
    api = (struct sockaddr_in){.sin_port = (in_port_t)ring->api_port,
                               .sin_addr = {ring->api_address}};
    own = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {ring->own_address}};
    bell_fd = bell;
    for (int i = 0; i < RING_STREAMS; i++)
        log_pipes[i] = (struct pollfd){.fd = logs[i], .events = POLLIN};
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (ring->filter)
        start_effect_filter();
    return pthread_atfork(NULL, NULL, detach_child);
}

/* The server arms the bell before it scans the slots, so one write per scan is enough. */
static void ring_bell(void)
{
    static const uint64_t one = 1;
    if (atomic_exchange(&ring->bell_armed, 0))
        syscall(SYS_write, bell_fd, &one, sizeof one);
}

static bool try_take(struct slot *slot)
{
    uint32_t expected = SLOT_POSTED;
    return atomic_load(&slot->state) == SLOT_POSTED &&
           atomic_compare_exchange_strong(&slot->state, &expected, SLOT_TAKEN);
}

/*
 * The server or a client may be waiting for this very core, so polling yields it. But busy work
 * then keeps the core for a whole time slice, whereas a handler woken from sleep would preempt it.
 * So a long yield pauses polling, for twice as long each time that it soon happens again.
 */
static void yield_core(void)
{
    static uint64_t pause_ns;
    uint64_t before = now_ns();
    sched_yield();
    uint64_t after = now_ns();
    if (after - before < CONTENDED_YIELD_NS)
        return;
    if (before > no_polling_until_ns + BACK_OFF_WINDOW_NS)
        pause_ns = SHORTEST_PAUSE_NS;
    else if (pause_ns < LONGEST_PAUSE_NS)
        pause_ns *= 2;
    no_polling_until_ns = after + pause_ns;
}

/* True if it took a call before `end_ns`. */
static bool poll_for_call(struct slot *slot, uint64_t end_ns)
{
    uint64_t next_yield_ns = 0;
    for (uint64_t now = now_ns(); now < end_ns && now >= no_polling_until_ns; now = now_ns()) {
        if (now >= next_yield_ns) {
            yield_core();
            next_yield_ns = now + YIELD_INTERVAL_NS;
        }
        if (try_take(slot))
            return true;
    }
    return false;
}

/*
 * Waking a sleeping core costs more than a short call. So a handler whose last call was brief, and
 * came within about the spin time, polls that long for the next.
 */
static void await_call(struct slot *slot)
{
    uint64_t start_ns = now_ns();
    if (calls_come_quickly && poll_for_call(slot, start_ns + ring->spin_ns))
        return;
    do {
        atomic_store(&ring->sleeping, ON_FUTEX);
        if (atomic_load(&slot->state) != SLOT_POSTED)
            syscall(SYS_futex, &ring->sleeping, FUTEX_WAIT, ON_FUTEX, NULL, NULL, 0);
    } while (!try_take(slot));
    atomic_store(&ring->sleeping, AWAKE);
    /* Sleeping itself lengthens the gap between a client's calls. */
    calls_come_quickly = now_ns() < start_ns + ring->spin_ns * 3 / 2;
}

static uint32_t stretch_bit(const struct slot *slot)
{
    uint32_t stretch = slot->blocks;
    return 1u << (stretch < 31 ? stretch : 31);
}

static void note_cpu(struct slot *slot)
{
    atomic_store_explicit(&slot->cpu, (uint32_t)(sched_getcpu() + 1), memory_order_relaxed);
}

static uint64_t begin_stretch(struct slot *slot)
{
    note_cpu(slot);
    return stretch_start_ns = now_ns();
}

static struct call begin_call(struct slot *slot)
{
    slot->started_ns = begin_stretch(slot);
    in_call = true;
    return (struct call){
        .payload = area_of(slot),
        .length = slot->length,
        .activation_id = slot->activation_id,
        .deadline_epoch_ms = slot->deadline_epoch_ms,
        .variables = area_of(slot) + slot->length + 1,
        .variables_length = slot->variables_length,
    };
}

struct call ring_take(void)
{
    struct slot *slot = current_slot();
    if (!try_take(slot))
        await_call(slot);
    return begin_call(slot);
}

bool ring_try_take(struct call *call)
{
    if (ring == NULL)
        _exit(0);
    struct slot *slot = current_slot();
    if (!try_take(slot)) {
        atomic_store(&ring->sleeping, IN_EVENT_LOOP);
        if (!try_take(slot))
            return false;
    }
    *call = begin_call(slot);
    return true;
}

size_t ring_max_result_bytes(void)
{
    return ring == NULL ? 0 : ring->max_result_bytes;
}

/*
 * Bytes written so far are those the server has read plus those still in the pipe. The server
 * cuts each stream at these offsets, so the next call can start before the pipes are drained.
 */
static void mark_log_ends(struct slot *slot)
{
    if (__fpending(stdout) > 0)
        fflush(stdout);
    for (;; sched_yield()) {
        uint32_t version = atomic_load(&ring->log_version);
        if (syscall(SYS_poll, log_pipes, RING_STREAMS, 0) < 0 && errno == EINTR)
            continue;
        for (int i = 0; i < RING_STREAMS; i++) {
            int unread = 0;
            if (log_pipes[i].revents & POLLIN)
                ioctl(log_pipes[i].fd, FIONREAD, &unread);
            slot->log_end[i] = atomic_load(&ring->log_read[i]) + (uint64_t)unread;
        }
        if (version % 2 == 0 && version == atomic_load(&ring->log_version))
            return;
    }
}

static uint64_t end_stretch(struct slot *slot)
{
    uint64_t now = now_ns();
    if (now - stretch_start_ns > ring->brief_ns)
        slot->long_stretches |= stretch_bit(slot);
    return now;
}

void ring_reply(uint32_t status, const char *reply, size_t length)
{
    if (ring == NULL)
        _exit(0);
    in_call = false;
    struct slot *slot = current_slot();
    if (length <= ring->area_bytes)
        memmove(area_of(slot), reply, length);
    slot->length = length > UINT32_MAX ? UINT32_MAX : (uint32_t)length;
    slot->status = status;
    mark_log_ends(slot);
    slot->finished_ns = end_stretch(slot);
    calls_come_quickly &= slot->blocks == 0 && slot->long_stretches == 0;
    /* A signal handler may have jumped out of a blocking call. */
    atomic_store_explicit(&ring->blocked_since_ns, 0, memory_order_relaxed);
    atomic_store(&slot->state, SLOT_DONE);
    cursor = (cursor + 1) % RING_SLOTS;
    ring_bell();
}

void ring_rehearse(uint32_t status, const char *reply, size_t length)
{
    static char area[64];
    struct slot unused = {.status = status};
    memmove(area, reply, length < sizeof area ? length : sizeof area);
    begin_stretch(&unused);
    mark_log_ends(&unused);
}

void ring_mark_connection(int fd, const struct sockaddr *peer, socklen_t peer_size)
{
    const struct sockaddr_in *to = (const struct sockaddr_in *)peer;
    if (api.sin_port == 0 || to == NULL || peer_size < sizeof *to || to->sin_family != AF_INET ||
        to->sin_port != api.sin_port || to->sin_addr.s_addr != api.sin_addr.s_addr)
        return;
    /* A socket that is bound already goes on as it is. */
    setsockopt(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &(int){1}, sizeof(int));
    bind(fd, (const struct sockaddr *)&own, sizeof own);
}

bool ring_in_call(void)
{
    return in_call;
}

void ring_block(void)
{
    int saved_errno = errno;
    in_call = false;
    atomic_store(&ring->blocked_since_ns, end_stretch(current_slot()));
    if (atomic_load(&ring->watched))
        ring_bell();
    errno = saved_errno;
}

/*
 * While calls outnumber cores, a call that has real work ahead asks the server for a core.
 * Otherwise it goes straight on, so a lone call never waits for the server.
 */
void ring_wake(void)
{
    if (ring == NULL)
        return;
    int saved_errno = errno;
    struct slot *slot = current_slot();
    slot->blocked_ns += now_ns() - ring->blocked_since_ns;
    slot->blocks++;
    atomic_store(&ring->blocked_since_ns, 0);
    if (atomic_load(&ring->watched) && !(slot->brief_stretches & stretch_bit(slot))) {
        note_cpu(slot);
        atomic_store(&ring->asking, 1);
        ring_bell();
        for (uint32_t asking; (asking = atomic_load(&ring->asking)) != 0;)
            syscall(SYS_futex, &ring->asking, FUTEX_WAIT, asking, NULL, NULL, 0);
    }
    begin_stretch(slot);
    in_call = true;
    errno = saved_errno;
}
