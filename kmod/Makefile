# Builds the modules for the running kernel, or for the one whose headers are in KDIR.
KDIR ?= /lib/modules/$(shell uname -r)/build
OUT  ?= $(abspath ../build/kmod/host)
SOURCES := Kbuild $(wildcard *.h uapi/*.h lend/*.[ch] tile/*.[ch] flow/*.[ch])
ifdef FOR_TESTS
SOURCES += $(wildcard tests/*/*.[ch])
endif

# Type information for BPF would need pahole, and nothing here uses it.
KBUILD_FLAGS := CONFIG_DEBUG_INFO_BTF_MODULES=
ifdef STRICT
KBUILD_FLAGS += W=1 KCFLAGS=-Werror
endif
ifdef SPARSE
KBUILD_FLAGS += C=2 CF=-Wsparse-error
endif

# Before 6.13, kbuild writes beside the sources, so it is given a copy of them.
.PHONY: modules
modules: $(addprefix $(OUT)/,$(SOURCES))
	@test -f $(KDIR)/Makefile || { echo "There are no kernel headers in $(KDIR)." \
	    "Install linux-headers-$$(uname -r), or set KDIR." >&2; exit 1; }
	$(MAKE) -C $(KDIR) M=$(OUT) $(KBUILD_FLAGS) modules

$(OUT)/%: %
	@install -D -m 644 $< $@
