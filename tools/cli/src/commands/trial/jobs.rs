//! A trial's batch jobs. Each is a process that begins its work at its first line of input, and
//! answers every line with how many MiB it has passed over, taken or written.

use std::fs::File;
use std::hint::black_box;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{Builder, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use manx_host::thread::set_affinity;
use manx_types::CoreSet;
use nix::fcntl::{FcntlArg, OFlag, fcntl, posix_fallocate};
use serde::{Deserialize, Serialize};

use crate::client::output;
use crate::commands::subject::Tool;

/// A hog or a flood leaves the service alone for this long, while the agent finds them both.
pub(super) const CALM: Duration = Duration::from_secs(1);
const MIB: usize = 1 << 20;
const MIB_WORDS: usize = MIB / size_of::<u64>();
const LINE_WORDS: usize = 8;
/// Many times a core's share of the L3.
const STREAM_MIB: usize = 64;
pub(super) const HOG_MIB: u32 = 256;
pub(super) const FLOOD_FILE_MIB: u64 = 256;
/// Each has one write of 1 MiB under way.
const FLOOD_THREADS: u64 = 32;
/// Direct I/O needs its buffer aligned to the disk's blocks.
const BLOCK_BYTES: usize = 4096;

static DONE_MIB: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Deserialize, Serialize)]
pub(super) enum Job {
    Loop { cores: CoreSet, streams: bool },
    Hog { after: Duration, over: Duration },
    Flood { folder: PathBuf },
}

fn pass_over_memory(streams: bool) {
    let (words, stride) =
        if streams { (STREAM_MIB * MIB_WORDS, LINE_WORDS) } else { (LINE_WORDS, 0) };
    let (mut memory, mut at) = (vec![0_u64; words], 0);
    loop {
        for _ in 0..MIB_WORDS / LINE_WORDS {
            memory[at] = black_box(memory[at] + 1);
            at = (at + stride) & (words - 1);
        }
        DONE_MIB.fetch_add(1, Ordering::Relaxed);
    }
}

fn grow(from: Instant, over: Duration) {
    for taken in 0..HOG_MIB {
        sleep((from + over * taken / HOG_MIB).saturating_duration_since(Instant::now()));
        black_box(vec![1_u8; MIB].leak());
        DONE_MIB.fetch_add(1, Ordering::Relaxed);
    }
}

/// Writes every 32nd MiB of the file, over and over, until a write fails.
fn flood(file: &File, block: &[u8], first_mib: u64) -> io::Result<()> {
    sleep(CALM);
    for count in 0.. {
        let at_mib = (first_mib + count * FLOOD_THREADS) % FLOOD_FILE_MIB;
        file.write_all_at(block, at_mib << 20)?;
        DONE_MIB.fetch_add(1, Ordering::Relaxed);
    }
    Ok(())
}

impl Job {
    fn begin(&self) -> Result<()> {
        match *self {
            Self::Loop { cores, streams } => {
                set_affinity(0, cores)?;
                for _ in cores.iter() {
                    Builder::new().spawn(move || pass_over_memory(streams))?;
                }
            }
            Self::Hog { after, over } => {
                Builder::new().spawn(move || grow(Instant::now() + after, over))?;
            }
            Self::Flood { ref folder } => {
                let failure = |what| format!("cannot {what} in {}", folder.display());
                // It has no name, so it goes however the job ends.
                let file = tempfile::tempfile_in(folder).with_context(|| failure("make a file"))?;
                posix_fallocate(&file, 0, (FLOOD_FILE_MIB << 20).try_into()?)
                    .with_context(|| failure("reserve space"))?;
                fcntl(&file, FcntlArg::F_SETFL(OFlag::O_DIRECT))
                    .with_context(|| failure("use direct I/O"))?;
                let bytes = vec![0_u8; MIB + BLOCK_BYTES].leak();
                fastrand::Rng::new().fill(bytes);
                let block = &bytes[bytes.as_ptr().align_offset(BLOCK_BYTES)..][..MIB];
                let file = Arc::new(file);
                for first_mib in 0..FLOOD_THREADS {
                    let file = Arc::clone(&file);
                    Builder::new().spawn(move || {
                        if let Err(error) = flood(&file, block, first_mib) {
                            eprintln!("cannot write its file: {error}");
                            std::process::exit(1);
                        }
                    })?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn run(&self) -> Result<()> {
        for (number, line) in io::stdin().lines().enumerate() {
            line?;
            if number == 0 {
                self.begin()?;
            }
            output::line(DONE_MIB.load(Ordering::Relaxed))?;
        }
        Ok(())
    }
}

/// The trial's end of a job.
pub(super) struct RunningJob {
    tool: Tool,
    line: BufReader<UnixStream>,
}

impl RunningJob {
    /// `words` are the arguments that make `manx` run a job.
    pub(super) fn start(words: [String; 2]) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let output = OwnedFd::from(theirs.try_clone()?);
        let tool = Tool::of_our_own("the job", |command| {
            command.args(words).stdin(OwnedFd::from(theirs)).stdout(output);
        })?;
        Ok(Self { tool, line: BufReader::new(ours) })
    }

    pub(super) fn pid(&self) -> u32 {
        self.tool.child.id()
    }

    /// The first call sets it to work.
    pub(super) fn progress(&mut self) -> Result<(f64, Instant)> {
        let mut answer = String::new();
        let _ =
            self.line.get_mut().write_all(b"\n").and_then(|()| self.line.read_line(&mut answer));
        Ok((answer.trim().parse().ok().with_context(|| self.tool.complaint())?, Instant::now()))
    }
}
