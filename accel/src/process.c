#include "process.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/random.h>

/* The kernel zeroes this in a child, even one made without the C library's fork(). */
static struct identity {
    _Atomic uint64_t serial;
    _Atomic uint64_t nonces;
    uint32_t nonce_prefix;
} * identity;

static _Atomic uint64_t numbers;
static int trouble;
static pthread_mutex_t identity_lock = PTHREAD_MUTEX_INITIALIZER;
pthread_mutex_t shelf_lock = PTHREAD_MUTEX_INITIALIZER;
pthread_mutex_t renewal_lock = PTHREAD_MUTEX_INITIALIZER;

static void before_fork(void)
{
    pthread_mutex_lock(&shelf_lock);
}

static void in_parent(void)
{
    pthread_mutex_unlock(&shelf_lock);
}

static void in_child(void)
{
    pthread_mutex_unlock(&shelf_lock);
    pthread_mutex_init(&identity_lock, NULL);
    pthread_mutex_init(&renewal_lock, NULL);
}

static void prepare(void)
{
    uint8_t probe;
    void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED || madvise(page, 4096, MADV_WIPEONFORK) || getentropy(&probe, 1))
        trouble = errno;
    else
        trouble = pthread_atfork(before_fork, in_parent, in_child);
    identity = page;
}

bool process_prepare(manxflow_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, prepare);
    errno = trouble;
    return !trouble || refuse(error, MANXFLOW_SYSTEM, "cannot set up a source of nonces: %m");
}

uint64_t process_next_number(void)
{
    return atomic_fetch_add_explicit(&numbers, 1, memory_order_relaxed) + 1;
}

uint64_t process_serial(void)
{
    uint64_t serial = atomic_load_explicit(&identity->serial, memory_order_acquire);
    if (serial)
        return serial;
    pthread_mutex_lock(&identity_lock);
    if (!identity->serial) {
        uint64_t start[2];
        /* It worked in prepare(). To go on without it would repeat the parent's nonces. */
        if (getentropy(start, sizeof(start)))
            abort();
        identity->nonces = start[0];
        identity->nonce_prefix = (uint32_t)start[1];
        identity->serial = process_next_number();
    }
    pthread_mutex_unlock(&identity_lock);
    return identity->serial;
}

/* A count from a random place among 2^96, shared by all keys. */
void process_next_nonce(uint8_t nonce[NONCE_BYTES])
{
    process_serial();
    uint64_t count = htobe64(atomic_fetch_add_explicit(&identity->nonces, 1, memory_order_relaxed));
    store32(nonce, identity->nonce_prefix);
    memcpy(nonce + 4, &count, sizeof(count));
}

bool thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument)
{
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGILL);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int refusal = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!refusal)
        pthread_setname_np(*thread, name);
    errno = refusal;
    return !refusal;
}
