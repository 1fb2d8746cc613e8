//! The redis-server that a node runs for itself when it is given none.

use std::cell::RefCell;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::Duration;

use faas_config::redis_url::{Endpoint, RedisUrl};
use faas_config::storage::{Fsync, Settings};
use manx_host::scheduling;
use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getppid};
use tokio::process::{Child, Command};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::upstream::{Fault, Upstream, within};
use crate::tokens;

const PROGRAMS: [&str; 2] = ["redis-server", "valkey-server"];
const SOCKET_FILE: &str = "redis.sock";
const CONFIG_FILE: &str = "redis.conf";
const LOG_FILE: &str = "redis.log";
const LOCK_FILE: &str = "lock";
/// An empty database costs Redis about 600 bytes. Lowering this would strand namespaces' data.
const DATABASES: u32 = 1024;
const RETRY: Duration = Duration::from_millis(5);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A server that lasted this long did not fail to start.
const STEADY: Duration = Duration::from_secs(10);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct PrivateRedis {
    folder: PathBuf,
    settings: Settings,
    password: String,
    wanted: Notify,
    stopping: Notify,
    /// Why it is not running, while it cannot be started.
    trouble: RefCell<Option<String>>,
}

impl PrivateRedis {
    pub(super) fn new(folder: PathBuf, settings: &Settings) -> Self {
        let (wanted, stopping, trouble) = Default::default();
        let password = tokens::secret();
        Self { folder, settings: settings.clone(), password, wanted, stopping, trouble }
    }

    pub(super) fn url(&self) -> RedisUrl {
        let endpoint = Endpoint::Unix(self.folder.join(SOCKET_FILE));
        RedisUrl { endpoint, user: None, password: Some(self.password.clone().into()), database: 0 }
    }

    /// Starts the server if it is not running, and waits until it listens.
    pub(super) async fn log_in(&self) -> Result<Upstream, Fault> {
        self.wanted.notify_one();
        loop {
            match Upstream::log_in(&self.url()).await {
                Err(Fault::Io(_) | Fault::Closed) => {}
                // The server of a node that has just crashed may still be there.
                Err(fault) if fault.is_refusal("WRONGPASS") => {}
                settled => return settled,
            }
            if let Some(trouble) = self.trouble.borrow().clone() {
                return Err(Fault::Private(trouble));
            }
            sleep(RETRY).await;
        }
    }

    /// Makes [`Self::supervise`] end the server and return.
    pub(super) fn stop(&self) {
        self.stopping.notify_one();
    }

    /// Must stay on one thread, because the kernel kills the server when that thread ends.
    pub(super) async fn supervise(&self) {
        let mut running = None;
        tokio::select! {
            () = self.keep_running(&mut running) => {}
            () = self.stopping.notified() => {}
        }
        if let Some((mut child, _lock)) = running {
            if let Some(pid) = child.id().and_then(|id| i32::try_from(id).ok()) {
                let _ = kill(Pid::from_raw(pid), Signal::SIGTERM);
            }
            if timeout(STOP_TIMEOUT, child.wait()).await.is_err() {
                let _ = child.kill().await;
            }
        }
    }

    async fn keep_running(&self, running: &mut Option<(Child, Flock<File>)>) {
        self.wanted.notified().await;
        let (mut pause, mut reported) = (FIRST_PAUSE, String::new());
        loop {
            self.trouble.take();
            let began = Instant::now();
            let trouble = match self.start().await {
                Ok(started) => {
                    let status = self.watch(&mut running.insert(started).0).await;
                    *running = None;
                    self.describe_end(status)
                }
                Err(error) => format!("cannot start the private Redis: {error}"),
            };
            if began.elapsed() >= STEADY {
                (pause, reported) = (FIRST_PAUSE, String::new());
            }
            if trouble != reported {
                tracing::warn!("{trouble}");
                reported.clone_from(&trouble);
            }
            // Clients wait through a first restart, and are told of a repeated failure.
            self.trouble.replace((pause > FIRST_PAUSE).then_some(trouble));
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    async fn start(&self) -> io::Result<(Child, Flock<File>)> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let lock = self.lock().await?;
        self.create(CONFIG_FILE)?.write_all(self.configuration().as_bytes())?;
        let log = self.create(LOG_FILE)?;
        let programs = match &self.settings.redis_server {
            Some(path) if path.components().count() > 1 => vec![std::path::absolute(path)?],
            Some(name) => vec![name.clone()],
            None => PROGRAMS.map(PathBuf::from).into(),
        };
        for program in &programs {
            match self.spawn(program, &lock, &log) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                spawned => return Ok((spawned?, lock)),
            }
        }
        Err(io::Error::other(format!(
            "{} was not found; install redis-server, set `redis_server` under [storage] to its \
             path, or pass --redis URL",
            programs[0].display()
        )))
    }

    /// The server inherits the lock, so a new one waits for the last one's processes to end.
    async fn lock(&self) -> io::Result<Flock<File>> {
        loop {
            match Flock::lock(self.create(LOCK_FILE)?, FlockArg::LockExclusiveNonblock) {
                Ok(lock) => return Ok(lock),
                Err((_, Errno::EAGAIN)) => sleep(RETRY).await,
                Err((_, errno)) => return Err(errno.into()),
            }
        }
    }

    fn create(&self, name: &str) -> io::Result<File> {
        let path = self.folder.join(name);
        File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
    }

    fn configuration(&self) -> String {
        let fsync = match self.settings.fsync {
            Fsync::Always => "always",
            Fsync::Everysec => "everysec",
            Fsync::No => "no",
        };
        let password = &self.password;
        format!(
            "# Manx writes this file afresh at each start.\n\
             port 0\nunixsocket {SOCKET_FILE}\nunixsocketperm 600\nrequirepass {password}\n\
             databases {DATABASES}\nappendonly yes\nappendfsync {fsync}\nsave \"\"\n\
             loglevel warning\n"
        )
    }

    fn spawn(&self, program: &Path, lock: &File, log: &File) -> io::Result<Child> {
        let parent = Pid::this();
        let die_with_parent = move || {
            scheduling::restore_slices();
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() == parent { Ok(()) } else { Err(Errno::ESRCH.into()) }
        };
        let mut command = Command::new(program);
        // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
        unsafe { command.pre_exec(die_with_parent) };
        command
            .arg(CONFIG_FILE)
            .current_dir(&self.folder)
            .stdin(lock.try_clone()?)
            .stdout(log.try_clone()?)
            .stderr(log.try_clone()?)
            // Ctrl-C at a terminal must not stop it before the functions have drained.
            .process_group(0)
            .spawn()
    }

    async fn watch(&self, child: &mut Child) -> io::Result<ExitStatus> {
        tokio::select! {
            status = child.wait() => return status,
            () = self.stuck_in_script() => {}
        }
        // Nothing else ends a script that has written. Its writes have not reached the log.
        tracing::warn!("a script has passed max_script_seconds; restarting the private Redis");
        child.start_kill()?;
        child.wait().await
    }

    async fn stuck_in_script(&self) {
        let limit = Duration::from_secs(self.settings.max_script_seconds.get().into());
        let ping = || async { Upstream::log_in(&self.url()).await?.ask(&[b"PING"]).await };
        let mut last_free = Instant::now();
        loop {
            sleep(limit / 8).await;
            match within(self.settings.timeout(), ping()).await {
                Err(fault) if fault.is_refusal("BUSY") && last_free.elapsed() >= limit => return,
                Err(fault) if fault.is_refusal("BUSY") => {}
                Err(Fault::Silent(_)) => {}
                _ => last_free = Instant::now(),
            }
        }
    }

    fn describe_end(&self, status: io::Result<ExitStatus>) -> String {
        let log = self.folder.join(LOG_FILE);
        // The next start empties the log.
        let kept = log.with_extension("log.old");
        let _ = fs::rename(&log, &kept);
        let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
        format!("the private Redis ended ({status}); its log is {}", kept.display())
    }
}
