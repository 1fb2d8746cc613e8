# Builds libmanx_tcmalloc.so. The top Makefile runs this, for `make alloc`.
VENDOR := build/alloc/vendor
SOURCE := $(VENDOR)/libtcmalloc-sys/c_src
# The source's own warnings are not ours to mend.
FLAGS  := -std=gnu++17 -DNDEBUG -DTCMALLOC_INTERNAL_8K_PAGES -fPIC -fno-semantic-interposition \
    -ffunction-sections -fdata-sections -ftls-model=initial-exec -fno-omit-frame-pointer \
    -isystem $(SOURCE)/abseil-cpp -isystem $(SOURCE)/tcmalloc

# Only what the library reaches. Headers take most of the time, so each list is compiled as one.
heap := $(addprefix tcmalloc/,allocation_sample allocation_sampling arena background \
    central_freelist common cpu_cache error_reporting global_stats guarded_page_allocator \
    huge_address_map huge_allocator huge_cache huge_page_aware_allocator page_allocator \
    page_allocator_interface pagemap parameters peak_heap_tracker sampler span stack_trace_table \
    static_vars stats system-alloc thread_cache transfer_cache)
support := $(addprefix tcmalloc/,deallocation_profiler experiment legacy_size_classes \
    malloc_extension malloc_hook sizemap $(addprefix internal/,allocation_guard cache_topology \
    environment hook_list logging memory_stats memory_tag mincore numa page_size pageflags percpu \
    residency sysinfo util))
sizes := tcmalloc/size_classes
powers := tcmalloc/experimental_pow2_size_class
base := $(addprefix absl/,$(addprefix base/internal/,cycleclock low_level_alloc raw_logging \
    spinlock spinlock_wait strerror sysinfo thread_identity throw_delegate unscaledcycleclock) \
    debugging/stacktrace $(addprefix debugging/internal/,address_is_readable elf_mem_image \
    vdso_support) numeric/int128 profiling/internal/exponential_biased time/clock time/duration \
    time/time)
strings := $(addprefix absl/strings/,ascii match numbers internal/memutil \
    $(addprefix internal/str_format/,arg bind extension float_conversion output parser))
tables := $(addprefix absl/,container/internal/raw_hash_set hash/internal/hash hash/internal/low_level_hash)
LISTS := heap support sizes powers base strings tables

# Constructors run in this order, so starting.o is last.
OBJECTS := $(LISTS:%=build/alloc/%.o) build/alloc/rseq.o \
    $(patsubst %,build/alloc/manx-%.o,forking reporting starting)

build/lib/libmanx_tcmalloc.so: $(OBJECTS) runtime/alloc/exports.map
	@mkdir -p $(@D)
	$(CXX) -shared -s -o $@.new $(OBJECTS) -pthread -ldl -static-libstdc++ -static-libgcc \
	    -Wl,--version-script=runtime/alloc/exports.map,--gc-sections,--wrap=mprotect,-z,defs,-z,now
	mv $@.new $@

$(VENDOR)/fetched: runtime/alloc/Cargo.lock
	MAKEFLAGS= MFLAGS= cargo vendor --quiet --locked --respect-source-config --manifest-path runtime/alloc/Cargo.toml $(VENDOR) >/dev/null
	touch $@

$(LISTS:%=build/alloc/%.o): build/alloc/%.o: $(VENDOR)/fetched runtime/alloc/build.mk
	printf '#include <%s.cc>\n' $($*) | $(CXX) $(FLAGS) -O2 -w -x c++ -c -o $@ -

build/alloc/rseq.o: $(VENDOR)/fetched
	$(CXX) $(FLAGS) -c -o $@ $(SOURCE)/tcmalloc/tcmalloc/internal/percpu_rseq_asm.S

build/alloc/manx-%.o: runtime/alloc/%.cpp runtime/alloc/library.h $(VENDOR)/fetched
	$(CXX) $(FLAGS) -O2 -Wall -Wextra -Werror -fno-access-control -c -o $@ $<
