#!/usr/bin/env bash
# Installs what a make target needs and this machine lacks: system packages with apt, and Python
# and npm packages under build/.
set -euo pipefail
cd "$(dirname "$0")/.."

goal=${1:?usage: setup.sh build|run|extras|cluster|deb|test|flow-test|guest|debug-guest|install-test|bench}
rust_minor=$(sed -n 's/^rust-version = "1\.\([0-9]*\)"/\1/p' Cargo.toml)
packages=()
descriptions=()

# need DESCRIPTION "DEBIAN PACKAGES" COMMAND...: notes the packages unless the command succeeds.
need() {
    local description=$1 names
    read -ra names <<<"$2"
    shift 2
    if ! "$@" >/dev/null 2>&1; then
        descriptions+=("$description")
        packages+=("${names[@]}")
    fi
}

has_rust() {
    local minor
    minor=$(cargo --version | cut -d. -f2) && ((minor >= rust_minor))
}

can_compile() {
    echo '#include <stdio.h>' | cc -E -
}

has_libclang() {
    [[ -n ${LIBCLANG_PATH:-} ]] || /sbin/ldconfig -p | grep -E 'libclang(-[0-9]+)?\.so'
}

has_sanitizers() {
    [[ -e $(clang -print-file-name=libclang_rt.fuzzer-x86_64.a) ]]
}

has_kernel_build_tools() {
    hash bc bison flex xz && [[ -e /usr/include/gelf.h ]]
}

has_postgresql() {
    hash initdb pgbench || compgen -G '/usr/lib/postgresql/*/bin/pgbench'
}

install_packages() {
    ((${#packages[@]} > 0)) || return 0
    if ! grep -qx 'VERSION_CODENAME=bookworm' /etc/os-release 2>/dev/null; then
        echo "Please install the following, and run make again:" >&2
        printf '  - %s\n' "${descriptions[@]}" >&2
        echo "On Debian 12 the packages are: ${packages[*]}" >&2
        exit 1
    fi
    local as_root=(env DEBIAN_FRONTEND=noninteractive)
    if ((EUID != 0)); then
        if ! command -v sudo >/dev/null; then
            echo "Please run this as root, and then make again: apt-get install ${packages[*]}" >&2
            exit 1
        fi
        as_root=(sudo "${as_root[@]}")
    fi
    echo "Installing ${packages[*]}"
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -y -qq --no-install-recommends "${packages[@]}"
}

# once STAMP SOURCE COMMAND...: runs the command unless it has already run for this source file.
once() {
    local stamp=$1 source=$2
    shift 2
    if ! cmp -s "$source" "$stamp"; then
        "$@"
        cp "$source" "$stamp"
    fi
}

install_python_packages() {
    [[ -x build/venv/bin/pip ]] || python3 -m venv build/venv
    once "build/venv/$2.installed" "$1" build/venv/bin/pip install --quiet --requirement "$1"
}

install_npm_packages() {
    mkdir -p build/npm
    cp tests/support/clients/package.json tests/support/clients/package-lock.json build/npm
    npm ci --prefix build/npm --silent --ignore-scripts --no-audit --no-fund
}

# unpack PACKAGE PROGRAM: installing such a package would start a server on every address.
unpack() {
    if PATH=$PATH:/usr/sbin:build/unpacked/usr/bin:build/unpacked/usr/sbin command -v "$2" >/dev/null; then
        return
    fi
    mkdir -p build/unpacked
    (cd build/unpacked && apt-get download -qq "$1" && dpkg --extract "$1"_*.deb . && rm "$1"_*.deb) ||
        echo "Please install $2, from the package $1." >&2
}

build_go_programs() {
    local folder=$PWD/build/go
    (cd tests/support/clients && go build -mod=readonly -o "$folder/wskdeploy" github.com/apache/openwhisk-wskdeploy)
    (cd tests/support/clients && go build -mod=readonly -o "$folder/linearizable" ./linearizable)
}

need "GNU make" make make --version
need "a C compiler and the C library's headers" "gcc libc6-dev" can_compile
need "Rust 1.$rust_minor or later, as from rustup" "rustc-web cargo-web ca-certificates" has_rust
need "Python 3" python3 python3 --version
need "a C++ compiler" g++ c++ --version
need "libclang, which bindgen loads" libclang1 has_libclang
need "pkg-config" pkgconf pkg-config --version
need "OpenSSL's headers" libssl-dev pkg-config --exists libcrypto
need "ISA-L's headers" libisal-dev pkg-config --exists libisal
need "libzstd's headers" libzstd-dev pkg-config --exists libzstd
need "liburing 2.2 or later, with its headers" liburing-dev pkg-config --atleast-version=2.2 liburing
need "libaccel-config's headers" "libaccel-config-dev uuid-dev" pkg-config --exists libaccel-config
need "simdjson's headers" libsimdjson-dev pkg-config --exists simdjson
if [[ $goal != build && $goal != deb ]]; then
    need "Python 3.11 or later, with venv" python3-venv \
        python3 -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))'
    need "Redis 7 or later" redis-server redis-server --version
fi
if [[ $goal == test || $goal == bench || $goal == cluster ]]; then
    need "etcd 3.4 or later" etcd-server etcd --version
fi
if [[ $goal == test || $goal == bench ]]; then
    need "jemalloc" libjemalloc2 test -e /usr/lib/x86_64-linux-gnu/libjemalloc.so.2
    need "mimalloc" libmimalloc2.0 test -e /usr/lib/x86_64-linux-gnu/libmimalloc.so.2
fi
if [[ $goal == test ]]; then
    if command -v rustup >/dev/null && ! { cargo clippy --version && cargo fmt --version; } >/dev/null 2>&1; then
        rustup component add clippy rustfmt
    fi
    need "clippy" rust-web-clippy cargo clippy --version
    need "rustfmt" rustfmt-web cargo fmt --version
    need "clang-format" clang-format clang-format --version
    need "Debian's Python" python3 test -x /usr/bin/python3
    need "ShellCheck" shellcheck shellcheck --version
    need "Node.js 18 or later, with npm" "nodejs npm" npm --version
    need "Go 1.19 or later" golang-go go version
    need "Chromium, with its driver" "chromium chromium-driver" hash chromium chromedriver
    need "ip" iproute2 hash ip
    need "valgrind" valgrind valgrind --version
    need "perf" linux-perf perf --version
    need "pqos" intel-cmt-cat hash pqos
    need "libfuse 3" libfuse3-3 test -e /usr/lib/x86_64-linux-gnu/libfuse3.so.3
    need "OpenSSL's command" openssl openssl version
    need "bzip2 and xz" "bzip2 xz-utils" hash bzip2 xz
    need "systemd-analyze" systemd systemd-analyze --version
fi
if [[ $goal == flow-test ]]; then
    need "clang, with its sanitizers and libFuzzer" "clang libclang-rt-dev" has_sanitizers
    need "DPDK, with its drivers" libdpdk-dev pkg-config --exists libdpdk
    need "protoc" protobuf-compiler protoc --version
    need "zstd's command" zstd zstd --version
fi
if [[ $goal == deb || $goal == test || $goal == install-test ]]; then
    need "Debian's packaging tools" "build-essential debhelper" dpkg -s build-essential debhelper
fi
if [[ $goal == install-test ]]; then
    need "debootstrap" debootstrap test -x /usr/sbin/debootstrap
    need "mke2fs" e2fsprogs test -x /sbin/mke2fs
    need "git" git git --version
fi
if [[ $goal == *guest || $goal == install-test ]]; then
    need "QEMU for x86-64" qemu-system-x86 qemu-system-x86_64 --version
    need "BusyBox" busybox-static test -x /bin/busybox
    need "cpio" cpio cpio --version
    need "depmod and modprobe" kmod test -x /sbin/depmod
    need "patchelf, for other suites' compilers" patchelf patchelf --version
    need "sparse" sparse sparse --version
    need "libelf, for the kernel's build tools" libelf1 test -e /usr/lib/x86_64-linux-gnu/libelf.so.1
fi
if [[ $goal == debug-guest ]]; then
    need "the kernel's build dependencies" "bc bison flex libelf-dev xz-utils" has_kernel_build_tools
fi
if [[ $goal == test || $goal == bench ]]; then
    need "wrk" wrk command -v wrk
fi
if [[ $goal == bench ]]; then
    need "fio" fio fio --version
    need "ip and tc" iproute2 hash ip tc
    need "PostgreSQL, with pgbench" postgresql has_postgresql
    need "zlib's headers" zlib1g-dev pkg-config --exists zlib
    need "valgrind" valgrind valgrind --version
fi
install_packages

[[ $goal != build && $goal != deb ]] || exit 0
install_python_packages examples/requirements.txt examples
if [[ $goal == extras || $goal == test || $goal == bench ]]; then
    install_python_packages tools/extras.txt extras
fi
case $goal in
test)
    install_python_packages tests/requirements.txt test
    once build/npm/installed tests/support/clients/package-lock.json install_npm_packages
    once build/go/built tests/support/clients/go.mod build_go_programs
    unpack prometheus promtool
    ;;
*guest | install-test) install_python_packages tests/requirements.txt test ;;
bench)
    install_python_packages tools/manx_tools/bench/requirements.txt bench
    unpack nginx nginx
    [[ -d build/bun ]] ||
        npm install --prefix build/bun --silent --ignore-scripts --no-save @oven/bun-linux-x64@1.5.0
    ;;
esac
