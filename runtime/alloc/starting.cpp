/* Turns TCMalloc's designs on, and runs its background thread. */
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <absl/time/clock.h>

#include "library.h"

extern "C" int __real_mprotect(void *, size_t, int);

namespace manx
{
pthread_mutex_t background_lock = PTHREAD_MUTEX_INITIALIZER;

namespace
{
/* TCMalloc's own default never gives memory back. */
constexpr size_t RELEASE_BYTES_PER_SECOND = 10 << 20;
constexpr absl::Duration REPORT_INTERVAL = absl::Milliseconds(50);

bool is_started, is_reporting;
unsigned long rounds;
thread_local bool is_background;

/*
 * With MANX_ALLOC_DEFER set, a process has no thread and no hugepages until it calls
 * manx_alloc_start. A template must have one thread, and each write in a process forked from it
 * would copy or split 2 MiB.
 */
bool is_deferred()
{
    return !is_started && getenv("MANX_ALLOC_DEFER");
}

/* A program whose own threads have all called pthread_exit must still end. */
bool is_alone()
{
    /* This opens nothing: the program may be counting on which descriptor comes next. */
    char target[1];
    struct stat tasks;
    bool has_main_ended = readlink("/proc/self/exe", target, sizeof target) < 0 && errno == ENOENT;
    /* A folder has two links of its own, and the main thread stays until the last has ended. */
    return has_main_ended && stat("/proc/self/task", &tasks) == 0 && tasks.st_nlink == 2 + 2;
}

void *run_background(void *)
{
    is_background = true;
    pthread_setname_np(pthread_self(), "tcmalloc");
    pthread_mutex_lock(&background_lock);
    tcmalloc::MallocExtension::ProcessBackgroundActions();
    return nullptr;
}

/* The thread takes none of the program's signals. */
void start_thread()
{
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, nullptr, run_background, nullptr) == 0)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void nap(absl::Duration duration)
{
    timespec left = absl::ToTimespec(duration);
    while (nanosleep(&left, &left) != 0 && errno == EINTR)
        ;
}

/* TCMalloc asks for three domains, and leaves two sockets to a NUMA mode that is not built here. */
void shard_two_domains()
{
    auto &sharded = tc::tc_globals.sharded_transfer_cache();
    if (sharded.num_shards_ == 2 && tc::tc_globals.CpuCacheActive())
        std::fill_n(sharded.active_for_class_, tc::kNumClasses, true);
}

bool is_in_use()
{
    using tcmalloc::MallocExtension;
    void *object = reinterpret_cast<decltype(&malloc)>(dlsym(RTLD_DEFAULT, "malloc"))(1);
    bool is_ours = MallocExtension::GetOwnership(object) == MallocExtension::Ownership::kOwned;
    reinterpret_cast<decltype(&free)>(dlsym(RTLD_DEFAULT, "free"))(object);
    return is_ours;
}

/* This is linked last, so that TCMalloc's own constructors have run. */
struct Lifetime {
    Lifetime()
    {
        if (!is_in_use()) {
            fprintf(stderr, "manx: %s has a malloc of its own, so it does not use TCMalloc\n",
                    program_invocation_short_name);
            return;
        }
        tc::tc_globals.InitIfNecessary();
        shard_two_domains();
        tcmalloc::MallocExtension::SetBackgroundReleaseRate(
            tcmalloc::MallocExtension::BytesPerSecond{RELEASE_BYTES_PER_SECOND});
        guard_forks();
        is_reporting = begin_reports();
        is_started = !is_deferred();
        if (is_started)
            start_thread();
    }

    ~Lifetime()
    {
        if (!is_reporting)
            return;
        pthread_mutex_lock(&background_lock);
        report(rounds, true);
        pthread_mutex_unlock(&background_lock);
    }
} lifetime;
} // namespace

void restart_in_child()
{
    rounds = 0;
    is_reporting = is_reporting && begin_reports();
    if (is_started)
        start_thread();
}
} // namespace manx

extern "C" void manx_alloc_start()
{
    if (!std::exchange(manx::is_started, true))
        manx::start_thread();
}

/* TCMalloc leaves hugepages to the machine's default, which is often only to give them if asked. */
extern "C" int __wrap_mprotect(void *start, size_t bytes, int protection)
{
    int result = __real_mprotect(start, bytes, protection), error = errno;
    bool is_heap = manx::tc::GetMemoryTag(start) == manx::tc::MemoryTag::kNormal;
    if (result == 0)
        madvise(start, bytes, is_heap && !manx::is_deferred() ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    errno = error;
    return result;
}

/* The background loop never returns, and sleeps through this hook of Abseil's between rounds. */
extern "C" void ABSL_INTERNAL_C_SYMBOL(AbslInternalSleepFor)(absl::Duration duration)
{
    using namespace manx;
    if (!is_background)
        return nap(duration);
    rounds++;
    const absl::Duration step = is_reporting ? REPORT_INTERVAL : duration;
    for (; duration > absl::ZeroDuration(); duration -= step) {
        pthread_mutex_unlock(&background_lock);
        nap(step);
        if (is_alone())
            exit(0);
        pthread_mutex_lock(&background_lock);
        if (is_reporting)
            report(rounds, false);
    }
}
