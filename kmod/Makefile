# Builds the modules for the running kernel, or for the one whose headers are in KDIR.
KDIR ?= /lib/modules/$(shell uname -r)/build
OUT  ?= $(abspath ../build/kmod/host)
SOURCES := Kbuild $(wildcard *.[ch] uapi/*.h lend/*.[ch] tile/*.[ch] flow/*.[ch])

HAS_URING_COMMANDS := $(shell grep -sl io_uring_cmd_done $(KDIR)/Module.symvers)
MODULES := lend tile $(if $(HAS_URING_COMMANDS),flow)
ifdef FOR_TESTS
SOURCES += $(wildcard tests/*/*.[ch])
MODULES += fake_power $(if $(HAS_URING_COMMANDS),fake_engines)
endif

# Type information for BPF would need pahole, and nothing here uses it.
KBUILD_FLAGS := CONFIG_DEBUG_INFO_BTF_MODULES=
ifdef STRICT
KBUILD_FLAGS += W=1 KCFLAGS=-Werror
endif
ifdef SPARSE
KBUILD_FLAGS += C=2 CF=-Wsparse-error
endif

BUILD = $(MAKE) -C $(KDIR) M=$(OUT) $(KBUILD_FLAGS) modules

# Before 6.13, kbuild writes beside the sources, so it is given a copy of them. It links no module
# if one fails to compile, so each is then tried alone.
.PHONY: modules
modules: $(addprefix $(OUT)/,$(SOURCES))
	@test -f $(KDIR)/Makefile || { echo "There are no kernel headers in $(KDIR)." \
	    "Install linux-headers-$$(uname -r), or set KDIR." >&2; exit 1; }
	@$(if $(HAS_URING_COMMANDS),,echo "manx_flow is skipped: this kernel has no io_uring commands.")
	+@$(BUILD) MANX_MODULES="$(MODULES)" || { for name in $(MODULES); do \
	    $(BUILD) MANX_MODULES=$$name >/dev/null 2>&1 && echo "manx_$$name was built." >&2 || \
	    { rm -f $(OUT)/manx_$$name.ko; echo "manx_$$name was not built." >&2; }; done; exit 1; }

$(OUT)/%: %
	@install -D -m 644 $< $@
