/*
 * Fork handlers, which TCMalloc lacks. A child must not inherit a lock that another thread held.
 *
 * The per-CPU caches' fast paths take none: they are restartable, and so never half done.
 */
#include <dlfcn.h>
#include <sched.h>

#include <bitset>

/* One of its locks is private to this file. */
#include <tcmalloc/tcmalloc.cc>

#include "library.h"

namespace manx
{
namespace
{
using absl::base_internal::SpinLock;
using Handler = void (*)();
using Register = int (*)(Handler, Handler, Handler, void *);

constexpr int TRIES = 1000;

/* The domains whose caches existed when the fork began. */
std::bitset<UINT8_MAX + 1> locked_shards;

/* Outer locks come first. */
template <typename Visit> void each_lock(Visit visit)
{
    auto &all = tc::tc_globals;
    visit(tc::release_lock);
    visit(tc::ThreadCache::threadcache_lock_);
    for (int cpu = 0; all.CpuCacheActive() && cpu < tc::NumCPUs(); cpu++)
        visit(all.cpu_cache().resize_[cpu].lock);
    for (size_t size_class = 0; size_class < tc::kNumClasses; size_class++) {
        for (int shard = 0; shard < all.sharded_transfer_cache().num_shards_; shard++)
            if (locked_shards[shard])
                visit(
                    all.sharded_transfer_cache().shards_[shard].transfer_caches[size_class].lock_);
        visit(all.transfer_cache().cache_[size_class].tc.lock_);
        visit(all.transfer_cache().central_freelist(size_class).lock_);
    }
    visit(all.allocation_samples.lock_);
    visit(all.deallocation_samples.profilers_lock_);
    visit(all.peak_heap_tracker().recorder_lock_);
    visit(all.sampled_allocation_recorder().graveyard_.lock);
    visit(all.guardedpage_allocator().guarded_page_lock_);
    visit(tc::pageheap_lock);
    visit(all.span_allocator().metadata_lock_);
    visit(all.threadcache_allocator().metadata_lock_);
    visit(all.sampledallocation_allocator().metadata_lock_);
    visit(all.linked_sample_allocator().metadata_lock_);
    visit(all.arena().arena_lock_);
    visit(all.system_allocator().spinlock_);
}

void unlock_first(size_t count)
{
    each_lock([&](SpinLock &lock) {
        if (count > 0 && count--)
            lock.Unlock();
    });
}

bool acquire(SpinLock &lock)
{
    for (int tries = 0; tries < TRIES; tries++, sched_yield())
        if (lock.TryLock())
            return true;
    return false;
}

/* It backs off if a lock does not come, so that no order in TCMalloc can deadlock with this one. */
void before_fork()
{
    pthread_mutex_lock(&background_lock);
    auto &sharded = tc::tc_globals.sharded_transfer_cache();
    for (int shard = 0; shard < sharded.num_shards_; shard++)
        locked_shards[shard] = sharded.shards_[shard].initialized;
    for (;; usleep(100)) {
        size_t held = 0;
        bool has_all = true;
        each_lock([&](SpinLock &lock) { held += (has_all = has_all && acquire(lock)); });
        if (has_all)
            return;
        unlock_first(held);
    }
}

void in_parent()
{
    unlock_first(SIZE_MAX);
    pthread_mutex_unlock(&background_lock);
}

void in_child()
{
    /* Another thread may have been making one of the rest. */
    auto &sharded = tc::tc_globals.sharded_transfer_cache();
    using Shard = std::remove_pointer_t<decltype(sharded.shards_)>;
    for (int shard = 0; shard < sharded.num_shards_; shard++)
        if (!locked_shards[shard])
            new (&sharded.shards_[shard]) Shard;
    in_parent();
    restart_in_child();
}

Register next_register()
{
    static auto next = reinterpret_cast<Register>(dlsym(RTLD_NEXT, "__register_atfork"));
    return next;
}
} // namespace

void guard_forks()
{
    tc::tc_globals.InitIfNecessary();
    [[maybe_unused]] static int error = next_register()(before_fork, in_parent, in_child, nullptr);
}
} // namespace manx

/* Others' handlers may allocate, so ours must be the first registered, and thus the innermost. */
extern "C" int __register_atfork(manx::Handler before, manx::Handler parent, manx::Handler child,
                                 void *owner)
{
    manx::guard_forks();
    return manx::next_register()(before, parent, child, owner);
}
