//! Runs a command once: to time it, or to watch whether the allocator serves it.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use manx_host::process;
use nix::libc;

use super::preload::Preload;
use super::program;
use crate::interruption::RUNNING;

/// Looks begin this close together, and take at most a tenth of the time.
const FIRST_LOOK: Duration = Duration::from_millis(1);
const LONGEST_WAIT: Duration = Duration::from_millis(50);
/// An allocator may take this much in hugepages for a launcher that uses next to nothing.
const IDLE_HUGE_KIB: u64 = 8 << 10;

pub(super) struct Ended {
    pub(super) status: ExitStatus,
    pub(super) seconds: f64,
    /// Of its largest process.
    pub(super) peak_rss_mib: f64,
}

struct Started {
    pid: i32,
    at: Instant,
}

/// One program in one process, at its largest.
#[derive(Clone, Copy, Default)]
struct Image {
    anonymous_kib: u64,
    huge_kib: u64,
    lacks_library: bool,
}

impl Started {
    fn new(command: &mut Command) -> Result<Self> {
        // A child that shared this process's memory until it began would inherit its peak.
        // SAFETY: the closure does nothing. Having one makes this a real fork.
        unsafe { command.pre_exec(|| Ok(())) };
        let (at, name) = (Instant::now(), command.get_program().to_string_lossy().into_owned());
        let pid = command.spawn().with_context(|| format!("cannot run {name}"))?.id().try_into()?;
        RUNNING.store(pid, Ordering::SeqCst);
        Ok(Self { pid, at })
    }

    fn wait(&self, flags: i32) -> Result<Option<Ended>> {
        // SAFETY: all zeros is a valid rusage.
        let (mut status, mut usage) = (0, unsafe { std::mem::zeroed::<libc::rusage>() });
        // SAFETY: both pointers are to locals.
        let found = unsafe { libc::wait4(self.pid, &mut status, flags, &mut usage) };
        if nix::errno::Errno::result(found)? == 0 {
            return Ok(None);
        }
        RUNNING.store(0, Ordering::SeqCst);
        let (status, seconds) = (ExitStatus::from_raw(status), self.at.elapsed().as_secs_f64());
        Ok(Some(Ended { status, seconds, peak_rss_mib: usage.ru_maxrss as f64 / 1024.0 }))
    }
}

pub(super) fn timed(command: &mut Command) -> Result<Ended> {
    Ok(Started::new(command)?.wait(0)?.expect("it was waited for"))
}

fn look(pid: i32, library: Option<&str>) -> Option<(PathBuf, Image)> {
    let path = |name| PathBuf::from(format!("/proc/{pid}/{name}"));
    let read = |name| fs::read(path(name)).ok().map(|it| String::from_utf8_lossy(&it).into_owned());
    let (program, maps, rollup) =
        (fs::read_link(path("exe")).ok()?, read("maps")?, read("smaps_rollup")?);
    let kib = |name| {
        rollup.lines().find_map(|it| it.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
    };
    // A preload is mapped before the C library.
    let is_loaded = maps.contains("/libc.so") || program::obstacle(&path("exe")).is_some();
    let lacks_library = is_loaded && library.is_some_and(|it| !maps.contains(it));
    let image = Image {
        anonymous_kib: kib("Anonymous:")?,
        huge_kib: kib("AnonHugePages:")?,
        lacks_library,
    };
    (is_loaded && fs::read_link(path("exe")).ok()? == program).then_some((program, image))
}

/// By the loader's log of a process, what the C library's `malloc` was bound to.
fn bound_malloc(log: &Path) -> Option<String> {
    let text = String::from_utf8_lossy(&fs::read(log).ok()?).into_owned();
    let is_it =
        |line: &&str| line.contains("symbol `malloc'") && line.contains("/libc.so.6 [0] to ");
    let target = |line: &str| Some(line.split_once(" [0] to ")?.1.split_once(" [")?.0.to_owned());
    // A program that takes malloc's address is bound to first, and passes the call on.
    let first = target(text.lines().rfind(is_it)?)?;
    let passing = format!("binding file {first} [0] to ");
    let own = text.lines().filter(|it| it.contains(&passing) && it.contains("symbol `malloc'"));
    // It may bind that address to itself as well.
    let onward = own.filter_map(target).rfind(|it| *it != first);
    onward.or(Some(first))
}

pub(super) struct Watched {
    pub(super) ended: Ended,
    /// Of the anonymous memory of its largest process, at its largest. None if it was too brief.
    pub(super) hugepage_percent: Option<f64>,
}

/// It fails if the allocator did not serve the process that took the most memory.
pub(super) fn watched(
    preload: &Preload,
    words: &[OsString],
    prepare: impl FnOnce(&mut Command),
) -> Result<Watched> {
    let (logs, mut command) = (tempfile::tempdir()?, preload.command(words));
    command.env("LD_DEBUG", "bindings").env("LD_DEBUG_OUTPUT", logs.path().join("log"));
    prepare(&mut command);
    let real = preload.library.as_deref().map(fs::canonicalize).transpose()?;
    let (started, mut images) = (Started::new(&mut command)?, HashMap::<_, Image>::new());
    let ended = loop {
        let began = Instant::now();
        for pid in process::tree(started.pid).map(|process| process.pid) {
            if let Some((program, image)) = look(pid, real.as_deref().and_then(Path::to_str)) {
                let largest = images.entry((pid, program)).or_insert(image);
                *largest = std::cmp::max_by_key(*largest, image, |it| it.anonymous_kib);
            }
        }
        if let Some(ended) = started.wait(libc::WNOHANG)? {
            break ended;
        }
        let usual = (started.at.elapsed() / 50).clamp(FIRST_LOOK, LONGEST_WAIT);
        std::thread::sleep(usual.max(9 * began.elapsed()).min(20 * LONGEST_WAIT));
    };
    let largest = images.iter().max_by_key(|(_, image)| {
        image.anonymous_kib.saturating_sub(image.huge_kib.min(IDLE_HUGE_KIB))
    });
    let pid = largest.map_or(started.pid, |((pid, _), _)| *pid);
    if let Some(library) = &preload.library {
        let lacking =
            images.iter().find(|((other, _), image)| *other == pid && image.lacks_library);
        if let Some(((_, program), _)) = lacking {
            let why =
                program::obstacle(program).unwrap_or("was started without it, or may not load it");
            bail!("the command ignores the preload: {} {why}", program.display());
        }
        let bound = bound_malloc(&logs.path().join(format!("log.{pid}")));
        if let Some(other) = bound.filter(|it| Path::new(it).file_name() != library.file_name()) {
            bail!("the command ignores the preload: its malloc comes from {other}");
        }
    }
    let own = images.iter().filter(|((other, _), _)| *other == pid).map(|(_, image)| image);
    let share = |it: &Image| 100.0 * it.huge_kib as f64 / it.anonymous_kib.max(1) as f64;
    Ok(Watched { ended, hugepage_percent: own.max_by_key(|it| it.anonymous_kib).map(share) })
}
