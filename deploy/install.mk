# Installing and packaging. The top Makefile includes this.
PREFIX     ?= /usr/local
SYSCONFDIR ?= $(if $(filter /usr /usr/local,$(PREFIX)),/etc,$(PREFIX)/etc)
VERSION    ?= $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)

TO    = $(DESTDIR)$(PREFIX)
CONF  = $(DESTDIR)$(SYSCONFDIR)/manx/manx.toml
STAGE = build/deb/manx
FILL  = sed -e 's|@BINDIR@|$(PREFIX)/bin|g; s|@SYSCONFDIR@|$(SYSCONFDIR)|g; s|@VERSION@|$(VERSION)|g'
PUT   = install -D -m 644

BASH_COMPLETION := share/bash-completion/completions/manx
ZSH_COMPLETION  := share/zsh/$(if $(filter /usr,$(PREFIX)),vendor-completions,site-functions)/_manx
FISH_COMPLETION := share/fish/vendor_completions.d/manx.fish
PYTHON_BINDING  := lib/python3/dist-packages/manxflow
PLUGINS          = $(wildcard build/lib/manxflow/*.so)
# They keep their paths, so that the links between them work.
PAGES            = $(shell find *.md accel deploy docs faas kmod runtime tools -name '*.md' -o -name '*.png')
UNITDIR ?= $(PREFIX)/lib/systemd/system

.PHONY: install install-alloc install-dkms uninstall deb

# Unlike `all`, this needs no toolchain while the program is current, as under sudo.
$(MANX_PROGRAM): Cargo.lock $(shell find accel/include accel/rust accel/src accel/traces faas kmod/uapi runtime tools/cli tools/model tools/report Cargo.toml -type f) \
    tools/manx_tools/forest.py tools/manx_tools/tuner.py
	$(MAKE) all

build/lib/libmanx_tcmalloc.so: $(wildcard runtime/alloc/*)
	$(MAKE) alloc
	touch $@

install: $(MANX_PROGRAM)
	install -D -s $(MANX_PROGRAM) "$(TO)/bin/manx"
	$(PUT) -t "$(TO)/include" faas/include/manx_action.h accel/include/manxflow.h
	install -D -s -m 644 -t "$(TO)/lib" build/lib/libmanxflow.so.1
	ln -sf libmanxflow.so.1 "$(TO)/lib/libmanxflow.so"
	for plugin in $(PLUGINS); do install -D -s -m 644 -t "$(TO)/lib/manxflow" $$plugin || exit; done
	sed 's|@PREFIX@|$(PREFIX)|' accel/manxflow.pc | $(FILL) | $(PUT) /dev/stdin "$(TO)/lib/pkgconfig/manxflow.pc"
	$(PUT) -t "$(TO)/$(PYTHON_BINDING)" accel/python/manxflow/*.py accel/python/manxflow/py.typed
	$(PUT) -t "$(TO)/share/doc/manx/flow" accel/traces/* examples/rpc/*
	$(PUT) -t "$(TO)/share/doc/manx/workflows" examples/workflows/*.py
	$(PUT) -t "$(TO)/share/doc/manx/cluster" deploy/cluster/*
	$(FILL) deploy/systemd/manx-agent.service | $(PUT) /dev/stdin "$(DESTDIR)$(UNITDIR)/manx-agent.service"
	$(FILL) deploy/systemd/manx-server.service | $(PUT) /dev/stdin "$(DESTDIR)$(UNITDIR)/manx-server.service"
	$(FILL) deploy/systemd/tmpfiles.conf | $(PUT) /dev/stdin "$(TO)/lib/tmpfiles.d/manx.conf"
	$(PUT) deploy/systemd/sysusers.conf "$(TO)/lib/sysusers.d/manx.conf"
	$(MANX_PROGRAM) completions bash | $(PUT) /dev/stdin "$(TO)/$(BASH_COMPLETION)"
	$(MANX_PROGRAM) completions zsh | $(PUT) /dev/stdin "$(TO)/$(ZSH_COMPLETION)"
	$(MANX_PROGRAM) completions fish | $(PUT) /dev/stdin "$(TO)/$(FISH_COMPLETION)"
	install -d "$(TO)/share/man/man1"
	umask 022 && $(MANX_PROGRAM) manual "$(TO)/share/man/man1"
	for page in $(PAGES); do $(PUT) $$page "$(TO)/share/doc/manx/$$page" || exit; done
	$(PUT) -t "$(TO)/share/doc/manx" deploy/grafana*.json deploy/alerts.yaml tools/extras.txt
	test -e "$(CONF)" || $(PUT) deploy/manx.toml "$(CONF)"

install-alloc: build/lib/libmanx_tcmalloc.so
	$(PUT) -t "$(TO)/lib" build/lib/libmanx_tcmalloc.so
	for part in abseil-cpp tcmalloc; do \
	    $(PUT) build/alloc/vendor/libtcmalloc-sys/c_src/$$part/LICENSE "$(TO)/share/doc/manx-tcmalloc/$$part.LICENSE" || exit; done

# DKMS installs all of a source tree's modules or none, so each module has its own.
install-dkms:
	for module in lend tile flow; do tree="$(DESTDIR)/usr/src/manx_$$module-$(VERSION)"; \
	    $(PUT) -t "$$tree" kmod/Kbuild kmod/*.[ch] && \
	    $(PUT) -t "$$tree/uapi" kmod/uapi/manx_$$module.h && \
	    $(PUT) -t "$$tree/$$module" kmod/$$module/*.[ch] && \
	    $(FILL) -e "s|@MODULE@|$$module|g" deploy/dkms/dkms.conf | $(PUT) /dev/stdin "$$tree/dkms.conf" || exit; done
	for hooks in postinst.d header_postinst.d; do \
	    install -D deploy/dkms/kernel-hook "$(DESTDIR)/etc/kernel/$$hooks/manx-dkms" || exit; done

# The configuration and the data stay.
uninstall:
	rm -f "$(DESTDIR)$(UNITDIR)"/manx-agent.service "$(DESTDIR)$(UNITDIR)"/manx-server.service
	cd "$(TO)" && rm -rf bin/manx include/manx_action.h lib/tmpfiles.d/manx.conf \
	    lib/sysusers.d/manx.conf $(BASH_COMPLETION) $(ZSH_COMPLETION) $(FISH_COMPLETION) \
	    share/man/man1/manx.1 share/man/man1/manx-*.1 share/doc/manx share/doc/manx-tcmalloc \
	    lib/libmanx_tcmalloc.so include/manxflow.h \
	    lib/libmanxflow.so lib/libmanxflow.so.1 lib/manxflow lib/pkgconfig/manxflow.pc $(PYTHON_BINDING)

deb: $(MANX_PROGRAM) build/lib/libmanx_tcmalloc.so
	@tools/setup.sh deb
	rm -rf build/deb
	mkdir -p $(STAGE)
	cp -r deploy/debian $(STAGE)
	printf 'manx (%s) unstable; urgency=medium\n\n  * Release.\n\n -- %s  %s\n' '$(VERSION)' \
	    "$$(sed -n 's/^Maintainer: //p' deploy/debian/control)" "$$(date -R)" >$(STAGE)/debian/changelog
	cd $(STAGE) && MAKEFLAGS= dpkg-buildpackage --build=binary --no-sign --compression-level=1
	rm -r $(STAGE)
