//! The connection that a program inherits from `rnic exec`.
//!
//! A program that has changed its user, its root directory or its `/proc` cannot find the RNIC's
//! socket. It opens a session by passing one end of a socket pair over this connection instead.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;

use crate::wire;

/// Holds the descriptor's number and inode. The program may have closed it and reused the number.
const VARIABLE: &str = "RNIC_INHERITED_SOCKET";

/// Returns the name and the value of the environment variable that identifies `connection`.
pub fn describe_inherited_socket(
    connection: BorrowedFd<'_>,
) -> std::io::Result<(&'static str, String)> {
    let inode = rustix::fs::fstat(connection)?.st_ino;
    Ok((VARIABLE, format!("{}:{inode}", connection.as_raw_fd())))
}

/// Returns a new connection to the RNIC, or `None` if this process has inherited none.
pub fn connect() -> Option<UnixStream> {
    let description = std::env::var(VARIABLE).ok()?;
    let number: RawFd = description
        .split_once(':')?
        .0
        .parse()
        .ok()
        .filter(|&fd| fd >= 0)?;
    // SAFETY: the number is only duplicated, which fails if it is not open.
    let inherited = unsafe { BorrowedFd::borrow_raw(number) }
        .try_clone_to_owned()
        .ok()?;
    let inode = rustix::fs::fstat(&inherited).ok()?.st_ino;
    (description == format!("{number}:{inode}")).then_some(())?;
    let (own_end, other_end) = UnixStream::pair().ok()?;
    wire::send(&inherited.into(), &(), &[other_end.as_fd()]).ok()?;
    Some(own_end)
}
