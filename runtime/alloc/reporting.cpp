/* Appends lines of JSON to a file for each process, in the folder that MANX_ALLOC_REPORT names. */
#include <fcntl.h>
#include <stdarg.h>
#include <unistd.h>

#include <absl/time/clock.h>
#include <tcmalloc/global_stats.h>
#include <tcmalloc/malloc_hook.h>

#include "library.h"

namespace manx
{
namespace
{
using Sampled = tcmalloc::MallocHook::SampledAlloc;

constexpr int64_t SAMPLE_BYTES = 256 << 10;
/* Powers of two of bytes, and powers of ten of microseconds. */
constexpr int SIZES = 48, LIFETIMES = 11;
/* A line follows the last by at least this share of the process's age, which bounds the file. */
constexpr int AGE_PARTS = 50;

/* Each sample stands for many objects. */
struct Size {
    std::atomic<uint64_t> samples, objects, bytes, freed[LIFETIMES];
} sizes[SIZES];

char path[PATH_MAX], line[64 << 10];
size_t length;
absl::Time began, next_line;

Size &size_of(const Sampled &sampled)
{
    int bits = sampled.requested_size ? absl::bit_width(sampled.requested_size - 1) : 0;
    return sizes[std::min(bits, SIZES - 1)];
}

/* In 256ths, since a large object's weight is little over 1. */
uint64_t weight_of(const Sampled &sampled)
{
    return sampled.weight * 256;
}

void on_new(const Sampled &sampled)
{
    Size &size = size_of(sampled);
    size.samples++;
    size.objects += weight_of(sampled);
    size.bytes += sampled.weight * sampled.requested_size;
}

void on_delete(const Sampled &sampled)
{
    /* It was made before the fork. */
    if (sampled.allocation_time < began)
        return;
    int power = 0;
    int64_t micros = absl::ToInt64Microseconds(absl::Now() - sampled.allocation_time);
    for (; micros > 0 && power < LIFETIMES - 1; micros /= 10)
        power++;
    size_of(sampled).freed[power] += weight_of(sampled);
}

/* It must not allocate, or it would be in its own figures. */
[[gnu::format(printf, 1, 2)]] void add(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    length = std::min(length + vsnprintf(line + length, sizeof line - length, format, values),
                      sizeof line - 1);
    va_end(values);
}

void add_tiers()
{
    tc::TCMallocStats stats;
    tc::ExtractTCMallocStats(&stats, false);
    add(R"("tiers":{"in_use":%lu,"rounding":%lu,"per_cpu":%lu,"transfer":%lu,"central":%lu,)"
        R"("page_heap":%lu,"metadata":%lu},)",
        tc::InUseByApp(stats), tc::tc_globals.sampled_internal_fragmentation_.value(),
        stats.per_cpu_bytes + stats.thread_bytes,
        stats.transfer_bytes + stats.sharded_transfer_bytes, stats.central_bytes,
        stats.pageheap.free_bytes, stats.metadata_bytes);
}

void add_caches()
{
    auto &caches = tc::tc_globals.cpu_cache();
    add(R"("cpus":[)");
    for (int cpu = 0, count = 0; tc::tc_globals.CpuCacheActive() && cpu < tc::NumCPUs(); cpu++) {
        auto misses = caches.GetTotalCacheMissStats(cpu);
        if (caches.HasPopulated(cpu))
            add(R"(%s{"capacity":%lu,"misses":%zu})", count++ ? "," : "", caches.Capacity(cpu),
                misses.underflows + misses.overflows);
    }
    auto &sharded = tc::tc_globals.sharded_transfer_cache();
    size_t hits = 0, lists[tc::central_freelist_internal::kNumLists] = {};
    for (size_t size_class = 1; size_class < tc::kNumClasses; size_class++) {
        hits += sharded.GetStats(size_class).remove_hits;
        for (size_t list = 0; list < std::size(lists); list++)
            lists[list] += tc::tc_globals.central_freelist(size_class).NumSpansInList(list);
    }
    add(R"(],"domains":%d,"domain_caches":%d,"domain_hits":%zu,"span_lists":[)",
        sharded.num_shards_, sharded.NumActiveShards(), hits);
    for (size_t list = 0; list < std::size(lists); list++)
        add("%s%zu", list ? "," : "", lists[list]);
    tc::PageHeapSpinLockHolder held;
    auto filler = tc::tc_globals.page_allocator().normal_impl_[0]->filler_.GetStats();
    add(R"(],"short_lived_hugepages":%zu,"long_lived_hugepages":%zu,)",
        filler.n_total[tc::kSparse].raw_num(), filler.n_total[tc::kDense].raw_num());
}

void add_sizes()
{
    add(R"("sizes":[)");
    for (int bits = 0, count = 0; bits < SIZES; bits++) {
        const Size &size = sizes[bits];
        if (!size.samples)
            continue;
        add(R"(%s{"up_to":%lu,"samples":%lu,"objects":%lu,"bytes":%lu,"freed":[)",
            count++ ? "," : "", 1UL << bits, size.samples.load(), size.objects / 256,
            size.bytes.load());
        for (int power = 0; power < LIFETIMES; power++)
            add("%s%lu", power ? "," : "", size.freed[power] / 256);
        add("]}");
    }
    add("]");
}
} // namespace

bool begin_reports()
{
    const char *folder = secure_getenv("MANX_ALLOC_REPORT");
    if (!folder)
        return false;
    began = next_line = absl::Now();
    /* A process that executes another program keeps its id. */
    snprintf(path, sizeof path, "%s/%d-%ld.report", folder, getpid(), absl::ToUnixNanos(began));
    for (Size &size : sizes)
        new (&size) Size();
    tcmalloc::MallocExtension::SetProfileSamplingInterval(SAMPLE_BYTES);
    static bool is_hooked = tcmalloc::MallocHook::AddSampledNewHook(on_new) &&
                            tcmalloc::MallocHook::AddSampledDeleteHook(on_delete);
    return is_hooked;
}

void report(unsigned long background_rounds, bool is_last)
{
    absl::Time now = absl::Now();
    if (now < next_line && !is_last)
        return;
    next_line = now + (now - began) / AGE_PARTS;
    length = 0;
    add(R"({"version":1,"ms":%ld,"rounds":%lu,)", absl::ToInt64Milliseconds(now - began),
        background_rounds);
    add_tiers();
    add_caches();
    add_sizes();
    add("}\n");
    /* The program may have closed, or be using, any descriptor that was kept. */
    int fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (fd >= 0) {
        [[maybe_unused]] ssize_t written = write(fd, line, length);
        close(fd);
    }
}
} // namespace manx
