//! Finds the socket at the client's end of a connection, in the kernel's TCP tables. `sock_diag`
//! would be quicker, but it is in a module that may be absent.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

use faas_http::service::Connection;

/// An IPv6 socket can have an IPv4 connection.
const TABLES: [&str; 2] = ["/proc/net/tcp", "/proc/net/tcp6"];
/// A read of a table can skip a row while other sockets come and go.
const MAX_READS: usize = 3;

#[derive(Debug, PartialEq)]
pub(super) struct Socket {
    pub(super) user: u32,
    pub(super) inode: u64,
}

/// Has an entry for each connection, which is empty if its client has closed it.
pub(super) fn of_clients(
    connections: impl Iterator<Item = Connection>,
) -> HashMap<Connection, Vec<Socket>> {
    let mut found: HashMap<_, _> = connections.map(|connection| (connection, Vec::new())).collect();
    for _ in 0..MAX_READS {
        let tables = TABLES.iter().filter_map(|path| File::open(path).ok());
        let rows = tables.flat_map(|table| BufReader::new(table).lines().map_while(Result::ok));
        for (connection, socket) in rows.filter_map(|row| read_row(&row)) {
            found.entry(connection).and_modify(|sockets| sockets.push(socket));
        }
        if found.values().all(|sockets| !sockets.is_empty()) {
            break;
        }
    }
    found
}

/// Takes the row's own end as the client's. The columns are described in the kernel's
/// Documentation/networking/proc_net_tcp.rst.
fn read_row(row: &str) -> Option<(Connection, Socket)> {
    let mut columns = row.split_ascii_whitespace().skip(1);
    let connection = Connection::new(address(columns.next()?)?, address(columns.next()?)?);
    let user = columns.nth(4)?.parse().ok()?;
    let inode = columns.nth(1)?.parse().ok()?;
    // A socket that has been closed has no inode, and may be shown as root's.
    (inode != 0).then_some((connection, Socket { user, inode }))
}

/// An address is printed in hexadecimal, as 32-bit words in the machine's byte order.
fn address(column: &str) -> Option<SocketAddr> {
    let (words, port) = column.split_once(':')?;
    let mut bytes = Vec::with_capacity(16);
    for start in (0..words.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(short) => IpAddr::from(short),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_clients_socket_is_found_only_while_it_is_open() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (accepted, client) = listener.accept().unwrap();
        let connection = Connection::new(client, accepted.local_addr().unwrap());
        let first = || of_clients([connection].into_iter()).remove(&connection).unwrap().pop();
        let file = std::fs::metadata(format!("/proc/self/fd/{}", stream.as_raw_fd())).unwrap();
        assert_eq!(first(), Some(Socket { user: file.uid(), inode: file.ino() }));
        drop(stream);
        assert_eq!(first(), None);
    }

    #[test]
    fn addresses_of_both_families_are_read() {
        for (column, expected) in [
            ("0100007F:0CA1", "127.0.0.1:3233"),
            ("0000000000000000FFFF00000100007F:0CA1", "[::ffff:127.0.0.1]:3233"),
            ("00000000000000000000000001000000:0CA1", "[::1]:3233"),
        ] {
            assert_eq!(address(column), expected.parse().ok());
        }
    }
}
