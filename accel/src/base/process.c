#include "process.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/random.h>

/* The kernel zeroes this in a child, even one made without the C library's fork(). */
static struct per_process {
    _Atomic uint64_t generation;
    _Atomic uint64_t nonces;
    uint32_t nonce_prefix;
} * per_process;

static _Atomic uint64_t last_id;
static int setup_errno;
static pthread_mutex_t per_process_lock = PTHREAD_MUTEX_INITIALIZER;
pthread_mutex_t definitions_lock = PTHREAD_MUTEX_INITIALIZER;
pthread_mutex_t rebuild_lock = PTHREAD_MUTEX_INITIALIZER;

static void before_fork(void)
{
    pthread_mutex_lock(&definitions_lock);
}

static void in_parent(void)
{
    pthread_mutex_unlock(&definitions_lock);
}

static void in_child(void)
{
    pthread_mutex_unlock(&definitions_lock);
    pthread_mutex_init(&per_process_lock, NULL);
    pthread_mutex_init(&rebuild_lock, NULL);
}

static void set_up(void)
{
    uint8_t probe;
    void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED || madvise(page, 4096, MADV_WIPEONFORK) || getentropy(&probe, 1))
        setup_errno = errno;
    else
        setup_errno = pthread_atfork(before_fork, in_parent, in_child);
    per_process = page;
}

bool process_prepare(manxflow_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    errno = setup_errno;
    return !setup_errno || refuse(error, MANXFLOW_SYSTEM, "cannot set up a source of nonces: %m");
}

uint64_t next_unique_id(void)
{
    return atomic_fetch_add_explicit(&last_id, 1, memory_order_relaxed) + 1;
}

uint64_t process_generation(void)
{
    uint64_t generation = atomic_load_explicit(&per_process->generation, memory_order_acquire);
    if (generation)
        return generation;
    pthread_mutex_lock(&per_process_lock);
    if (!per_process->generation) {
        uint64_t start[2];
        /* getentropy worked in set_up(). Going on without it would repeat the parent's nonces. */
        if (getentropy(start, sizeof(start)))
            abort();
        per_process->nonces = start[0];
        per_process->nonce_prefix = (uint32_t)start[1];
        per_process->generation = next_unique_id();
    }
    pthread_mutex_unlock(&per_process_lock);
    return per_process->generation;
}

/* Nonces count up from a random 96-bit start. All keys share the one counter. */
void process_next_nonce(uint8_t nonce[NONCE_BYTES])
{
    process_generation();
    uint64_t count =
        htobe64(atomic_fetch_add_explicit(&per_process->nonces, 1, memory_order_relaxed));
    store32(nonce, per_process->nonce_prefix);
    memcpy(nonce + 4, &count, sizeof(count));
}

bool thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument)
{
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGILL);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int code = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!code)
        pthread_setname_np(*thread, name);
    errno = code;
    return !code;
}
