/*
 * The seccomp filter of a handler that may run a speculative stage. It allows the system calls that
 * concern only this process, and asks the server about every other. The server's side is the
 * dispatcher's effect_filter module.
 */
#include "ring.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define PASS SECCOMP_RET_ALLOW
#define ASK SECCOMP_RET_USER_NOTIF
#define FAIL(number) (SECCOMP_RET_ERRNO | (number))

/* clang-format off */
static const int process_local[] = {
    SYS_futex, SYS_read, SYS_recvfrom, SYS_poll, SYS_sched_yield, SYS_readv, SYS_pread64,
    SYS_preadv, SYS_recvmsg, SYS_lseek, SYS_fstat, SYS_fstatfs, SYS_getdents64, SYS_getcwd,
    SYS_fadvise64, SYS_brk, SYS_munmap, SYS_mprotect, SYS_mremap, SYS_madvise, SYS_mincore,
    SYS_mbind, SYS_get_mempolicy, SYS_membarrier, SYS_pkey_alloc, SYS_pkey_free, SYS_pkey_mprotect,
    SYS_memfd_create, SYS_ppoll, SYS_select, SYS_pselect6,
    SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait, SYS_eventfd2, SYS_pipe, SYS_pipe2, SYS_dup,
    SYS_socket, SYS_socketpair, SYS_getsockopt, SYS_setsockopt, SYS_getsockname, SYS_getpeername,
    SYS_nanosleep, SYS_clock_nanosleep, SYS_clock_gettime, SYS_clock_getres, SYS_gettimeofday,
    SYS_time, SYS_times, SYS_timerfd_create, SYS_timerfd_settime, SYS_setitimer, SYS_getitimer,
    SYS_alarm, SYS_pause, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn,
    SYS_rt_sigtimedwait, SYS_sigaltstack, SYS_restart_syscall, SYS_getpid, SYS_gettid, SYS_getppid,
    SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_getgroups, SYS_getrandom, SYS_getrusage,
    SYS_getrlimit, SYS_getcpu, SYS_uname, SYS_sysinfo, SYS_sched_getaffinity, SYS_sched_getparam,
    SYS_sched_getscheduler, SYS_set_robust_list, SYS_rseq, SYS_arch_prctl, SYS_prctl, SYS_capget,
    SYS_exit, SYS_exit_group,
};

static const int path_lookups[] = {
    SYS_stat, SYS_lstat, SYS_newfstatat, SYS_statx, SYS_access, SYS_faccessat, SYS_faccessat2,
    SYS_readlink, SYS_readlinkat,
};

/* A filter cannot see what these would do, so libraries are made to do without. */
static const int opaque[] = {SYS_clone3, SYS_io_uring_setup, SYS_io_uring_enter, SYS_openat2};

static const int local_ioctls[] = {FIONREAD, FIONBIO, FIOCLEX, FIONCLEX, TCGETS, TIOCGWINSZ};
static const int local_fcntls[] = {F_GETFL, F_SETFL, F_GETFD, F_SETFD, F_DUPFD, F_DUPFD_CLOEXEC};
/* clang-format on */

struct program {
    unsigned short length;
    struct sock_filter steps[512];
};

static void add(struct program *program, unsigned code, unsigned value, unsigned skipped_if_not)
{
    program->steps[program->length++] = (struct sock_filter){code, 0, skipped_if_not, value};
}

static void load(struct program *program, size_t offset)
{
    add(program, BPF_LD | BPF_W | BPF_ABS, offset, 0);
}

static void decide(struct program *program, int call, unsigned verdict)
{
    add(program, BPF_JMP | BPF_JEQ, call, 1);
    add(program, BPF_RET, verdict, 0);
}

/* `test` is BPF_JEQ or BPF_JSET, on the low half of the argument. */
static void decide_if(struct program *program, int call, int argument, unsigned test,
                      unsigned value, unsigned verdict)
{
    add(program, BPF_JMP | BPF_JEQ, call, 4);
    load(program, offsetof(struct seccomp_data, args) + 8 * argument);
    add(program, BPF_JMP | test, value, 1);
    add(program, BPF_RET, verdict, 0);
    load(program, offsetof(struct seccomp_data, nr));
}

static void add_file_rules(struct program *program, bool has_shared_folders)
{
    decide_if(program, SYS_mmap, 3, BPF_JSET, MAP_ANONYMOUS, PASS);
    decide_if(program, SYS_mmap, 3, BPF_JSET, MAP_SHARED, ASK);
    decide(program, SYS_mmap, PASS);
    decide_if(program, SYS_newfstatat, 3, BPF_JSET, AT_EMPTY_PATH, PASS);
    decide_if(program, SYS_statx, 2, BPF_JSET, AT_EMPTY_PATH, PASS);
    if (has_shared_folders)
        return;
    decide_if(program, SYS_openat, 2, BPF_JSET, O_ACCMODE | O_CREAT | O_TRUNC, ASK);
    decide(program, SYS_openat, PASS);
    for (size_t i = 0; i < COUNT(path_lookups); i++)
        decide(program, path_lookups[i], PASS);
}

int effect_filter_install(int bell, bool has_shared_folders)
{
    struct program program = {0};
    load(&program, offsetof(struct seccomp_data, arch));
    program.steps[program.length++] =
        (struct sock_filter){BPF_JMP | BPF_JEQ, 1, 0, AUDIT_ARCH_X86_64};
    add(&program, BPF_RET, FAIL(ENOSYS), 0);
    load(&program, offsetof(struct seccomp_data, nr));
    for (size_t i = 0; i < COUNT(process_local); i++)
        decide(&program, process_local[i], PASS);
    for (size_t i = 0; i < COUNT(opaque); i++)
        decide(&program, opaque[i], FAIL(ENOSYS));
    for (size_t i = 0; i < COUNT(local_ioctls); i++)
        decide_if(&program, SYS_ioctl, 1, BPF_JEQ, local_ioctls[i], PASS);
    for (size_t i = 0; i < COUNT(local_fcntls); i++)
        decide_if(&program, SYS_fcntl, 1, BPF_JEQ, local_fcntls[i], PASS);
    decide_if(&program, SYS_tgkill, 0, BPF_JEQ, getpid(), PASS);
    decide_if(&program, SYS_prlimit64, 0, BPF_JEQ, 0, PASS);
    add_file_rules(&program, has_shared_folders);

    /* The bell passes by its number, so nothing may take that number until the stage's turn. */
    decide_if(&program, SYS_write, 0, BPF_JEQ, bell, PASS);
    decide_if(&program, SYS_close, 0, BPF_JEQ, bell, ASK);
    decide_if(&program, SYS_dup2, 1, BPF_JEQ, bell, ASK);
    decide_if(&program, SYS_dup3, 1, BPF_JEQ, bell, ASK);
    decide(&program, SYS_close, PASS);
    decide(&program, SYS_dup2, PASS);
    decide(&program, SYS_dup3, PASS);
    add(&program, BPF_RET, ASK, 0);

    const unsigned flags = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_TSYNC |
                           SECCOMP_FILTER_FLAG_TSYNC_ESRCH | SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    long listener = prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
                        ?: syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags,
                                   &(struct sock_fprog){program.length, program.steps});
    return listener < 0 ? -errno : (int)listener;
}
