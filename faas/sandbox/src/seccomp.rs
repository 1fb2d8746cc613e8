//! The system calls that functions may not make.
//!
//! Calls newer than this list, and those that a filter cannot see into, fail as if the kernel
//! lacked them, so libraries fall back. That makes the allowed calls a closed set.

use std::collections::BTreeMap;

use libc::*;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch, sock_filter,
};

/// The newest call that has been considered. The x32 ABI's numbers are all higher.
const LAST_KNOWN: c_long = SYS_fchmodat2;
const OPAQUE: [c_long; 4] =
    [SYS_clone3, SYS_io_uring_setup, SYS_io_uring_enter, SYS_io_uring_register];

#[rustfmt::skip]
const REFUSED: &[c_long] = &[
    // Other processes' memory and descriptors
    SYS_ptrace, SYS_process_vm_readv, SYS_process_vm_writev, SYS_process_madvise, SYS_pidfd_getfd,
    SYS_kcmp, SYS_migrate_pages, SYS_move_pages,
    // Mounts and namespaces
    SYS_mount, SYS_umount2, SYS_pivot_root, SYS_open_tree, SYS_move_mount, SYS_fsopen, SYS_fsconfig,
    SYS_fsmount, SYS_fspick, SYS_mount_setattr, SYS_unshare, SYS_setns, SYS_open_by_handle_at,
    SYS_name_to_handle_at,
    // Wide parts of the kernel that functions do not need
    SYS_bpf, SYS_perf_event_open, SYS_userfaultfd, SYS_keyctl, SYS_add_key, SYS_request_key,
    SYS_fanotify_init, SYS_modify_ldt, SYS_uselib, SYS_lookup_dcookie,
    // The machine itself
    SYS_kexec_load, SYS_kexec_file_load, SYS_init_module, SYS_finit_module, SYS_delete_module,
    SYS_reboot, SYS_swapon, SYS_swapoff, SYS_syslog, SYS_acct, SYS_quotactl, SYS_quotactl_fd,
    SYS_iopl, SYS_ioperm, SYS_settimeofday, SYS_clock_settime, SYS_sethostname, SYS_setdomainname,
    SYS_vhangup,
];

/// These calls make objects that outlive the process, and that a view of files does not isolate.
const LASTING: [c_long; 4] = [SYS_shmget, SYS_semget, SYS_msgget, SYS_mq_open];

const NAMESPACES: [c_int; 7] = [
    CLONE_NEWNS,
    CLONE_NEWCGROUP,
    CLONE_NEWUTS,
    CLONE_NEWIPC,
    CLONE_NEWUSER,
    CLONE_NEWPID,
    CLONE_NEWNET,
];
const FAMILIES: [c_int; 4] = [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK];

/// The program in hexadecimal. `is_fresh` adds what would let one call reach the next.
pub(super) fn program(is_fresh: bool) -> String {
    let rules = refusals(is_fresh).expect("the filter's rules are valid");
    let instructions = absences().into_iter().chain(rules);
    let bytes = instructions.flat_map(|sock_filter { code, jt, jf, k }| {
        [&code.to_ne_bytes()[..], &[jt, jf], &k.to_ne_bytes()].concat()
    });
    hex::encode(bytes.collect::<Vec<_>>())
}

fn refusals(is_fresh: bool) -> Result<BpfProgram, BackendError> {
    let test = |argument, operation, value: c_int| {
        let value = value.unsigned_abs().into();
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, operation, value)
    };
    let has_flag = |flag: c_int| {
        SeccompRule::new(vec![test(0, SeccompCmpOp::MaskedEq(flag.unsigned_abs().into()), flag)?])
    };
    let other_family = FAMILIES.into_iter().map(|family| test(0, SeccompCmpOp::Ne, family));
    let other_family = SeccompRule::new(other_family.collect::<Result<_, _>>()?)?;
    // The C library asks netlink for the machine's addresses when it resolves a name.
    let other_netlink =
        vec![test(0, SeccompCmpOp::Eq, AF_NETLINK)?, test(2, SeccompCmpOp::Ne, NETLINK_ROUTE)?];

    let mut rules: BTreeMap<_, _> = REFUSED.iter().map(|&call| (call, Vec::new())).collect();
    rules.insert(SYS_clone, NAMESPACES.into_iter().map(has_flag).collect::<Result<_, _>>()?);
    rules.insert(SYS_socket, vec![other_family, SeccompRule::new(other_netlink)?]);
    // Typing into the server's terminal.
    let terminal_input =
        SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, TIOCSTI)?;
    rules.insert(SYS_ioctl, vec![SeccompRule::new(vec![terminal_input])?]);
    if is_fresh {
        rules.extend(LASTING.map(|call| (call, Vec::new())));
        rules.insert(SYS_prlimit64, vec![SeccompRule::new(vec![test(0, SeccompCmpOp::Ne, 0)?])?]);
    }
    let refusal = SeccompAction::Errno(EPERM.unsigned_abs());
    SeccompFilter::new(rules, SeccompAction::Allow, refusal, TargetArch::x86_64)?.try_into()
}

/// seccompiler has one action for a filter, and no rule for a range of calls.
fn absences() -> Vec<sock_filter> {
    let instruction =
        |code: u32, jt, jf, k| sock_filter { code: code.try_into().expect("16 bits"), jt, jf, k };
    let absent = instruction(BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ERRNO | ENOSYS.unsigned_abs());
    let tests = OPAQUE.map(|call| (BPF_JEQ, call)).into_iter().chain([(BPF_JGT, LAST_KNOWN)]);
    let checks = tests.flat_map(|(comparison, call)| {
        let number = call.try_into().expect("32 bits");
        [instruction(BPF_JMP | comparison | BPF_K, 0, 1, number), absent.clone()]
    });
    [instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0, 0)].into_iter().chain(checks).collect()
}
