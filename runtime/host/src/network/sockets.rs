//! Reads the TCP sockets of a network namespace, through the kernel's `sock_diag` interface.
//!
//! The offsets are those of `linux/inet_diag.h`, and of `struct tcp_info` in `linux/tcp.h`.

use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use nix::sched::{CloneFlags, setns};
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};

use crate::thread::Tid;

const HEADER_BYTES: usize = 16;
const REQUEST_BYTES: u32 = 72;
/// The size of `struct inet_diag_msg`, which attributes follow.
const SUMMARY_BYTES: usize = 72;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const ONE_SOCKET: u16 = 0x1;
const ALL_SOCKETS: u16 = 0x301;
const INET_DIAG_INFO: u8 = 2;
const TCP: u8 = 6;
const IPV4: u8 = 2;
const IPV6: u8 = 10;
const LISTEN: u8 = 10;
/// Established, FIN-WAIT-1, CLOSE-WAIT and LAST-ACK, in which data may be in flight, and listening.
const STATES: u32 = (1 << 1) | (1 << 4) | (1 << 8) | (1 << 9) | (1 << LISTEN);

/// A network namespace, by its inode.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Namespace(u64);

impl Namespace {
    pub fn of(tid: Tid) -> Option<Self> {
        Some(Self(fs::metadata(format!("/proc/{tid}/ns/net")).ok()?.ino()))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct TcpSocket {
    family: u8,
    /// `struct inet_diag_sockid`, by which the kernel finds it again.
    id: [u8; 48],
    /// Zero if no process has it open.
    pub inode: u64,
    pub local: SocketAddr,
    pub peer: IpAddr,
    pub is_listening: bool,
    pub last_sent_ago: Duration,
    pub smoothed_rtt: Duration,
    pub rtt_deviation: Duration,
    /// The least of the last five minutes. `None` until a round trip has been measured.
    pub min_rtt: Option<Duration>,
}

fn bytes_at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    bytes_at(bytes, offset).map(u16::from_ne_bytes)
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes_at(bytes, offset).map(u32::from_ne_bytes)
}

fn attribute(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let length = usize::from(u16_at(attributes, 0)?);
        let value = attributes.get(4..length)?;
        if u16_at(attributes, 2)? == wanted {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

impl TcpSocket {
    fn parse(message: &[u8]) -> Option<Self> {
        let [family, state] = bytes_at(message, 0)?;
        let id: [u8; 48] = bytes_at(message, 4)?;
        let address = |offset| match family {
            IPV4 => bytes_at::<4>(&id, offset).map(IpAddr::from),
            _ => bytes_at::<16>(&id, offset).map(|it| IpAddr::from(it).to_canonical()),
        };
        let info = attribute(message.get(SUMMARY_BYTES..)?, INET_DIAG_INFO.into())?;
        let micros = |us: u32| Duration::from_micros(us.into());
        Some(Self {
            family,
            id,
            inode: u32_at(message, 68)?.into(),
            local: SocketAddr::new(address(4)?, u16::from_be_bytes(bytes_at(&id, 0)?)),
            peer: address(20)?,
            is_listening: state == LISTEN,
            last_sent_ago: Duration::from_millis(u32_at(info, 44)?.into()),
            smoothed_rtt: micros(u32_at(info, 68)?),
            rtt_deviation: micros(u32_at(info, 72)?),
            min_rtt: u32_at(info, 148).filter(|&us| us != u32::MAX).map(micros),
        })
    }

    /// A connection to any of the namespace's own addresses goes through loopback.
    pub fn is_loopback(&self) -> bool {
        self.peer.is_loopback() || self.peer == self.local.ip()
    }
}

/// One namespace's sockets. It keeps that namespace alive, and serves one thread at a time.
#[derive(Debug)]
pub struct SocketTable(OwnedFd);

impl SocketTable {
    /// Opens the table of the namespace that a thread is in. Another namespace than the caller's
    /// needs CAP_SYS_ADMIN.
    pub fn open(tid: Tid) -> io::Result<Self> {
        let open_here = || {
            let (flags, protocol) = (SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkSockDiag);
            Ok(Self(socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?))
        };
        let namespace = File::open(format!("/proc/{tid}/ns/net"))?;
        if namespace.metadata()?.ino() == fs::metadata("/proc/thread-self/ns/net")?.ino() {
            return open_here();
        }
        // A thread of its own enters the namespace, so the caller cannot be stranded there.
        let open_there = || setns(&namespace, CloneFlags::CLONE_NEWNET).map(|()| open_here())?;
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, open_there)?;
            thread.join().expect("opening a socket does not panic")
        })
    }

    /// Visits every socket, and a listening one before its connections. However few there are, the
    /// kernel walks the whole machine's hash table.
    pub fn for_each(&self, mut visit: impl FnMut(TcpSocket)) -> io::Result<()> {
        // The kernel sends at most this much at once.
        let mut buffer = vec![0; 32 << 10];
        for family in [IPV4, IPV6] {
            self.ask(ALL_SOCKETS, family, &[0; 48])?;
            while self.receive(&mut buffer, &mut visit)? {}
        }
        Ok(())
    }

    /// A socket's present state, or `None` if it has closed. This costs one hash lookup.
    pub fn reread(&self, socket: &TcpSocket) -> Option<TcpSocket> {
        let mut found = None;
        self.ask(ONE_SOCKET, socket.family, &socket.id).ok()?;
        self.receive(&mut [0; 2048], |socket| found = Some(socket)).ok()?;
        found
    }

    fn ask(&self, flags: u16, family: u8, id: &[u8; 48]) -> io::Result<()> {
        let sequence_and_port = [0; 8];
        let request: [&[u8]; 7] = [
            &REQUEST_BYTES.to_ne_bytes(),
            &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
            &flags.to_ne_bytes(),
            &sequence_and_port,
            &[family, TCP, 1 << (INET_DIAG_INFO - 1), 0],
            &STATES.to_ne_bytes(),
            id,
        ];
        send(self.0.as_raw_fd(), &request.concat(), MsgFlags::empty())?;
        Ok(())
    }

    /// Reads one batch of messages, and returns false if it has the mark that ends a listing.
    fn receive(&self, buffer: &mut [u8], mut visit: impl FnMut(TcpSocket)) -> io::Result<bool> {
        // The kernel makes each reply during the system call before, so there is no need to wait.
        let length = recv(self.0.as_raw_fd(), buffer, MsgFlags::MSG_DONTWAIT)?;
        let mut rest = &buffer[..length];
        while let Some((length, kind)) = u32_at(rest, 0).zip(u16_at(rest, 4)) {
            let length = length as usize;
            let body = rest.get(HEADER_BYTES..length).ok_or(io::ErrorKind::InvalidData)?;
            if kind != SOCK_DIAG_BY_FAMILY {
                // Both an error and the mark at the end start with a negated errno.
                let errno = bytes_at(body, 0).map_or(0, i32::from_ne_bytes).saturating_neg();
                return if errno != 0 {
                    Err(io::Error::from_raw_os_error(errno))
                } else {
                    Ok(false)
                };
            }
            TcpSocket::parse(body).into_iter().for_each(&mut visit);
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use nix::sys::stat::fstat;
    use nix::unistd::gettid;

    use super::*;

    #[test]
    fn a_connection_is_listed_after_its_listener_and_is_found_again_until_it_closes() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let mut client = TcpStream::connect(address).unwrap();
        let mut server = listener.accept().unwrap().0;
        std::thread::sleep(Duration::from_millis(300));

        let table = SocketTable::open(gettid().as_raw()).unwrap();
        let mut listed = Vec::new();
        table.for_each(|it| listed.extend((it.local == address).then_some(it))).unwrap();
        let [listening, connected] = listed[..] else { panic!("{listed:?}") };
        assert!(listening.is_listening && !connected.is_listening && connected.is_loopback());
        assert_eq!(connected.inode, fstat(&server).unwrap().st_ino);
        assert!(connected.last_sent_ago >= Duration::from_millis(250));

        let began = std::time::Instant::now();
        server.write_all(b"x").unwrap();
        client.read_exact(&mut [0]).unwrap();
        let reread = table.reread(&connected).unwrap();
        assert!(reread.last_sent_ago <= began.elapsed() + Duration::from_millis(10));
        assert!(reread.min_rtt.unwrap() <= reread.smoothed_rtt);

        drop((server, client));
        assert!(table.reread(&connected).is_none());
    }
}
