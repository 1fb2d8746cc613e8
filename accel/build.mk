# libmanxflow, its plugins, and the programs that test it. The top Makefile runs this.
FLOW_SOURCES  := $(wildcard accel/src/*/*.c accel/src/*/*.cpp)
FLOW_HEADERS  := $(wildcard accel/include/*.h accel/src/*/*.h) kmod/uapi/manx_flow.h \
                 accel/traces/built-in.flow
FLOW_PACKAGES := libcrypto libisal libzstd liburing libaccel-config simdjson
FLOW_FLAGS    := -D_GNU_SOURCE -Wall -Wextra -Werror -g -fPIC -fvisibility=hidden \
                 -Iaccel/include -Iaccel/src -Ikmod/uapi -Iaccel/traces
# GCC would pack the JSON reader's two pointers into a vector, which slows parsing by a quarter.
FLOW_CXX_FLAGS := -std=c++17 -fno-exceptions -fno-tree-slp-vectorize
FLOW_LIBS      = $(shell pkg-config --libs $(FLOW_PACKAGES)) -lstdc++ -lm -pthread
FLOW_LIBRARY  := build/lib/libmanxflow.so.1
WITH_FLOW     := -Iaccel/include -Lbuild/lib -lmanxflow -Wl,-rpath,'$$ORIGIN/../lib'
DPDK_SOURCES  := $(wildcard accel/plugins/dpdk/*.[ch])

# $(call flow_objects,NAME,C COMPILER,FLAGS) makes a set of objects, NAME_OBJECTS.
define flow_objects
$(1)_OBJECTS := $(FLOW_SOURCES:accel/src/%=build/flow/$(1)/%.o)
build/flow/$(1)/%.o: accel/src/% $(FLOW_HEADERS)
	@mkdir -p $$(@D)
	@$(2) $(3) $(FLOW_FLAGS) $$(if $$(filter %.c,$$<),-std=gnu11,$(FLOW_CXX_FLAGS)) -c -o $$@ $$<
endef
ADDRESS_FLAGS := -O1 -fsanitize=address,undefined -fno-sanitize-recover=all
THREAD_FLAGS  := -O1 -fsanitize=thread
$(eval $(call flow_objects,plain,$(CC),-O2))
$(eval $(call flow_objects,address,clang,$(ADDRESS_FLAGS) -fsanitize=fuzzer-no-link))
$(eval $(call flow_objects,thread,clang,$(THREAD_FLAGS)))

.PHONY: library tests benches
library: $(FLOW_LIBRARY) build/lib/pkgconfig/manxflow.pc \
    $(if $(shell pkg-config --exists libdpdk 2>/dev/null && echo yes),build/lib/manxflow/dpdk.so) \
    $(if $(QPL),build/lib/manxflow/iaa.so)

# A thread's exit calls into it, so it cannot be unloaded.
$(FLOW_LIBRARY): $(plain_OBJECTS)
	@mkdir -p $(@D)
	$(CC) -shared -Wl,-soname,$(@F),-z,nodelete,-z,defs -o $@ $^ $(FLOW_LIBS)
	ln -sf $(@F) build/lib/libmanxflow.so

build/lib/pkgconfig/manxflow.pc: accel/manxflow.pc accel/include/manxflow.h
	install -D -m 644 accel/include/manxflow.h build/include/manxflow.h
	sed 's|@PREFIX@|$${pcfiledir}/../..|; s|@VERSION@|$(VERSION)|' $< | install -D -m 644 /dev/stdin $@

build/lib/manxflow/dpdk.so: $(DPDK_SOURCES) $(FLOW_HEADERS)
	@mkdir -p $(@D)
	$(CC) -std=gnu11 -O2 $(FLOW_FLAGS) -DALLOW_EXPERIMENTAL_API -shared -o $@ $(filter %.c,$^) \
	    $$(pkg-config --cflags --libs libdpdk)

build/lib/manxflow/iaa.so: accel/plugins/iaa.c $(FLOW_HEADERS)
	@mkdir -p $(@D)
	$(CC) -std=gnu11 -O2 $(FLOW_FLAGS) -I$(QPL)/include -shared -Wl,--exclude-libs,ALL -o $@ $< \
	    -L$(QPL)/lib -L$(QPL)/lib64 -lqpl -lstdc++ -ldl

tests: library $(addprefix build/flow/,differential module fake_dsa.so fuzz \
    differential-address stress-address calls-address differential-thread stress-thread)
	accel/check-layers.sh build/flow/plain $(FLOW_SOURCES:accel/src/%=%)
benches: library build/flow/overhead build/flow/pipeline

TEST_FLAGS := $(C_FLAGS) -g -Iaccel/include -Iaccel/src -Ikmod/uapi
SUPPORT    := accel/tests/support.h

build/flow/differential build/flow/module: build/flow/%: accel/tests/%.c $(SUPPORT) $(FLOW_LIBRARY)
	$(CC) $(TEST_FLAGS) -O2 -o $@ $< $(WITH_FLOW) -luring

build/flow/%-address: accel/tests/%.c $(SUPPORT) $(address_OBJECTS)
	clang $(TEST_FLAGS) $(ADDRESS_FLAGS) -fsanitize-link-c++-runtime -o $@ $< $(address_OBJECTS) $(FLOW_LIBS)

build/flow/%-thread: accel/tests/%.c $(SUPPORT) $(thread_OBJECTS)
	clang $(TEST_FLAGS) $(THREAD_FLAGS) -o $@ $< $(thread_OBJECTS) $(FLOW_LIBS)

build/flow/fuzz: accel/tests/fuzz.c $(SUPPORT) $(address_OBJECTS)
	clang $(TEST_FLAGS) $(ADDRESS_FLAGS) -fsanitize-link-c++-runtime -fsanitize=fuzzer -o $@ $< $(address_OBJECTS) $(FLOW_LIBS)

build/flow/fake_dsa.so: $(wildcard accel/tests/fake_dsa*) $(SUPPORT)
	@mkdir -p $(@D)
	$(CC) $(TEST_FLAGS) -O2 -shared -fPIC -o $@ $(filter %.c,$^)

build/flow/overhead: accel/bench/overhead.c $(SUPPORT) $(FLOW_LIBRARY)
	$(CC) $(TEST_FLAGS) -O2 -o $@ $< $(WITH_FLOW)

build/flow/pipeline: accel/bench/pipeline.cpp $(FLOW_LIBRARY)
	$(CXX) -std=c++17 -Wall -Wextra -Werror -O2 -o $@ $< $(WITH_FLOW) -lz $(FLOW_LIBS)

.SECONDARY:
