//! A process's standard output and error, and the log lines made from them.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::task::{Context, Poll, ready};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::stat::{Mode, fchmod};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub const STREAMS: usize = 2;
const STREAM_NAMES: [&str; STREAMS] = ["stdout", "stderr"];
const CHUNK_BYTES: usize = 16_384;
/// The largest pipe that a process can ask for without privileges.
pub const MAX_PIPE_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub struct Output([AsyncFd<OwnedFd>; STREAMS]);

impl Output {
    /// Returns the read ends and the write ends.
    pub(super) fn pipes() -> io::Result<(Self, [OwnedFd; STREAMS])> {
        let pipe = || {
            let (read, write) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
            fcntl(&read, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            // Opening /dev/stdout is checked against this, and the function is another user.
            fchmod(&write, Mode::from_bits_truncate(0o622))?;
            io::Result::Ok((faas_io::readiness::watch(read, Interest::READABLE)?, write))
        };
        let (stdout, stderr) = (pipe()?, pipe()?);
        Ok((Self([stdout.0, stderr.0]), [stdout.1, stderr.1]))
    }

    /// Read ends for the process itself. With copies of the server's own, it could make the server's
    /// reads block.
    pub(super) fn reopen(&self) -> io::Result<[File; STREAMS]> {
        let [stdout, stderr] = self.0.each_ref().map(|pipe| {
            let path = format!("/proc/self/fd/{}", pipe.as_raw_fd());
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
        });
        Ok([stdout?, stderr?])
    }

    pub fn inodes(&self) -> io::Result<[u64; STREAMS]> {
        let [stdout, stderr] = self.0.each_ref().map(nix::sys::stat::fstat);
        Ok([stdout?.st_ino, stderr?.st_ino])
    }

    /// Appends one chunk of what the pipe holds now. Returns its size.
    pub fn read(&self, stream: usize, into: &mut Vec<u8>) -> usize {
        thread_local! {
            static CHUNK: RefCell<Box<[u8]>> = RefCell::new(vec![0; CHUNK_BYTES].into());
        }
        CHUNK.with_borrow_mut(|chunk| {
            let length = nix::unistd::read(&self.0[stream], chunk).unwrap_or(0);
            into.extend_from_slice(&chunk[..length]);
            length
        })
    }

    /// Calls `read` when the stream may have data, and is ready if that returned some. A closed
    /// stream is never ready again.
    pub fn poll_read(
        &self,
        stream: usize,
        context: &mut Context<'_>,
        mut read: impl FnMut() -> usize,
    ) -> Poll<()> {
        loop {
            let Ok(mut guard) = ready!(self.0[stream].poll_read_ready(context)) else {
                return Poll::Pending;
            };
            // A pipe gives all that it has, so after a short read only a new event brings more.
            let length = read();
            if length > 0 {
                (length < CHUNK_BYTES).then(|| guard.clear_ready());
                return Poll::Ready(());
            }
            if guard.ready().is_read_closed() {
                return Poll::Pending;
            }
            guard.clear_ready();
        }
    }

    /// Feeds `log` for as long as it is polled.
    pub(super) async fn follow(&self, log: &mut Log) -> std::convert::Infallible {
        let mut chunk = Vec::new();
        std::future::poll_fn(|context| {
            for stream in 0..STREAMS {
                if self.poll_read(stream, context, || self.read(stream, &mut chunk)).is_ready() {
                    log.push(stream, &std::mem::take(&mut chunk));
                    context.waker().wake_by_ref();
                }
            }
            Poll::Pending
        })
        .await
    }

    /// Feeds `log` what the pipes hold now.
    pub(super) fn drain(&self, log: &mut Log) {
        for stream in 0..STREAMS {
            let mut rest = Vec::new();
            while rest.len() < MAX_PIPE_BYTES && self.read(stream, &mut rest) > 0 {}
            log.push(stream, &rest);
        }
    }
}

/// One activation's log, in OpenWhisk's line format. The limit counts time stamps too, so that a
/// flood of empty lines is bounded like any other.
#[derive(Debug)]
pub struct Log {
    limit_bytes: usize,
    used_bytes: usize,
    lines: Vec<String>,
    unfinished: [Vec<u8>; STREAMS],
}

/// `2026-01-01T00:00:00.000000Z stdout: `
const PREFIX_BYTES: usize = 36;

/// A log line's stream, and its text without the prefix.
pub fn split_line(line: &str) -> (usize, &str) {
    let (prefix, text) = line.split_at_checked(PREFIX_BYTES).unwrap_or(("", line));
    (usize::from(prefix.contains(STREAM_NAMES[1])), text)
}

impl Log {
    pub fn new(limit_bytes: usize) -> Self {
        Self { limit_bytes, used_bytes: 0, lines: Vec::new(), unfinished: Default::default() }
    }

    pub fn push(&mut self, stream: usize, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            if self.used_bytes > self.limit_bytes {
                return;
            }
            if self.unfinished[stream].is_empty() {
                self.used_bytes += PREFIX_BYTES;
            }
            let room = self.limit_bytes.saturating_sub(self.used_bytes);
            self.used_bytes += piece.len();
            self.unfinished[stream].extend_from_slice(&piece[..piece.len().min(room)]);
            if piece.ends_with(b"\n") {
                self.end_line(stream);
            }
        }
    }

    /// Returns the lines, and starts the next activation's log.
    pub fn finish(&mut self) -> Vec<String> {
        if self.used_bytes == 0 {
            return Vec::new();
        }
        (0..STREAMS).for_each(|stream| self.end_line(stream));
        if std::mem::take(&mut self.used_bytes) > self.limit_bytes && self.limit_bytes > 0 {
            let limit = self.limit_bytes;
            let reason = format!("the total bytes size exceeds the limit of {limit} bytes");
            self.add_line(1, &format!("Logs were truncated because {reason}."));
        }
        std::mem::take(&mut self.lines)
    }

    fn end_line(&mut self, stream: usize) {
        let line = std::mem::take(&mut self.unfinished[stream]);
        if !line.is_empty() {
            self.add_line(stream, String::from_utf8_lossy(&line).trim_end_matches(['\n', '\r']));
        }
    }

    fn add_line(&mut self, stream: usize, text: &str) {
        self.lines.push(format!("{:.6} {}: {text}", jiff::Timestamp::now(), STREAM_NAMES[stream]));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(log: &mut Log) -> Vec<String> {
        log.finish().iter().map(|line| line.split_once(' ').unwrap().1.to_owned()).collect()
    }

    #[test]
    fn lines_are_joined_across_reads_and_kept_apart_by_stream() {
        let mut log = Log::new(1000);
        log.push(0, b"caf\xc3");
        log.push(1, b"oops\r\n");
        log.push(0, b"\xa9\n\nlast \xff");
        let expected = ["stderr: oops", "stdout: café", "stdout: ", "stdout: last \u{fffd}"];
        assert_eq!(texts(&mut log), expected);
        assert!(log.finish().is_empty());
    }

    #[test]
    fn a_flood_is_cut_at_the_limit_and_the_next_log_is_whole() {
        for flood in [vec![b'\n'; 100_000], vec![b'x'; 100_000]] {
            let mut log = Log::new(1000);
            log.push(0, &flood);
            let mut lines = log.finish();
            assert!(lines.pop().unwrap().contains("Logs were truncated"));
            assert!((900..=1000).contains(&lines.concat().len()));
            log.push(0, b"next\n");
            assert_eq!(texts(&mut log), ["stdout: next"]);
        }
    }

    #[test]
    fn fuzzed_output_reads_the_same_whole_or_a_byte_at_a_time() {
        manx_mutate::bytes(&["one\r\ntwo é\n\nthree"], |output| {
            let (mut whole, mut bytewise) = (Log::new(300), Log::new(300));
            whole.push(0, output);
            output.chunks(1).for_each(|byte| bytewise.push(0, byte));
            assert_eq!(texts(&mut whole), texts(&mut bytewise));
            true
        });
    }
}
