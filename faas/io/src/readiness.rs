//! Registers descriptors with the reactor.

use std::io;
use std::os::fd::OwnedFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub fn watch(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an OwnedFd stays open until it is dropped, and no caller replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}
