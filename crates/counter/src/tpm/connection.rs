//! The transport of TPM frames, with a deadline.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::retry::{Attempt, retry_until};
use super::{Error, Result, Tcti};

/// The maximum frame size of Linux's TPM driver, in either direction.
pub(super) const MAX_FRAME_SIZE: usize = 4096;

/// A tag, the frame's size, and a command or response code.
const HEADER_SIZE: usize = 10;

/// One connection. swtpm and `/dev/tpm0` accept one client at a time, so connections are
/// short-lived.
pub(super) struct Connection {
    file: File,
    deadline: Instant,
}

impl Connection {
    /// Connects to `tcti`. All I/O on the connection must finish within `timeout`.
    pub(super) fn open(tcti: &Tcti, timeout: Duration) -> io::Result<Self> {
        let deadline = Instant::now() + timeout;
        let descriptor = match tcti {
            Tcti::Device(path) => open_device(path, deadline)?,
            Tcti::Unix(path) => connect_unix(path, timeout)?,
            Tcti::Tcp(host, port) => connect_tcp(host, *port, timeout)?,
        };
        Ok(Self { file: descriptor.into(), deadline })
    }

    pub(super) fn deadline(&self) -> Instant {
        self.deadline
    }

    fn remaining_time(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Sends a command, and returns the whole response.
    pub(super) fn exchange(&mut self, command: &[u8]) -> Result<Vec<u8>> {
        self.file.write_all(command)?;
        let (mut response, mut length) = (vec![0; MAX_FRAME_SIZE], 0);
        loop {
            self.wait_until_readable()?;
            match self.file.read(&mut response[length..])? {
                0 => return Err(io::Error::other("the TPM closed the connection").into()),
                read => length += read,
            }
            let &[_, _, a, b, c, d, ..] = &response[..length] else { continue };
            let size = u32::from_be_bytes([a, b, c, d]) as usize;
            if !(HEADER_SIZE..=MAX_FRAME_SIZE).contains(&size) {
                return Err(Error::InvalidResponse(format!(
                    "the frame size is {size}, expected {HEADER_SIZE} to {MAX_FRAME_SIZE}"
                )));
            }
            if length >= size {
                response.truncate(length);
                return Ok(response);
            }
        }
    }

    fn wait_until_readable(&self) -> io::Result<()> {
        let ready = retry_on_intr(|| {
            let timeout = Timespec::try_from(self.remaining_time()).map_err(|_| Errno::INVAL)?;
            poll(&mut [PollFd::new(&self.file, PollFlags::IN)], Some(&timeout))
        })?;
        if ready == 0 {
            return Err(io::Error::new(ErrorKind::TimedOut, "timed out waiting for a response"));
        }
        Ok(())
    }
}

fn open_device(path: &Path, deadline: Instant) -> io::Result<OwnedFd> {
    // If `path` named a file or a disk by mistake, a command would overwrite its first bytes.
    if !fs::metadata(path)?.file_type().is_char_device() {
        return Err(io::Error::new(ErrorKind::InvalidInput, "the path is not a character device"));
    }
    // Without O_NONBLOCK, the driver's write blocks on the TPM with no timeout.
    let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    Ok(retry_while_busy(deadline, || rustix::fs::open(path, flags, Mode::empty()))?)
}

/// `/dev/tpm0` allows only one open, and the driver cannot block until the other user closes it.
fn retry_while_busy<T>(
    deadline: Instant,
    mut open: impl FnMut() -> rustix::io::Result<T>,
) -> rustix::io::Result<T> {
    retry_until(deadline, || match open() {
        busy @ Err(Errno::BUSY) => Attempt::Retry(busy),
        result => Attempt::Done(result),
    })
}

fn connect_unix(path: &Path, timeout: Duration) -> io::Result<OwnedFd> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
    let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
    // This timeout also applies to `connect` when the listener's backlog is full.
    set_socket_timeout(&socket, Timeout::Send, Some(timeout))?;
    let address = SocketAddrUnix::new(path)?;
    retry_on_intr(|| rustix::net::connect(&socket, &address))?;
    Ok(socket)
}

fn connect_tcp(host: &str, port: u16, timeout: Duration) -> io::Result<OwnedFd> {
    let mut last_error = io::Error::new(ErrorKind::NotFound, "the host has no address");
    for address in (host, port).to_socket_addrs()? {
        match TcpStream::connect_timeout(&address, timeout) {
            Ok(stream) => return Ok(stream.into()),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

#[cfg(test)]
impl Connection {
    /// Returns a connection and the TPM's end of it.
    pub(super) fn pair(timeout: Duration) -> (Self, std::os::unix::net::UnixStream) {
        let (client_socket, tpm_socket) = std::os::unix::net::UnixStream::pair().unwrap();
        (
            Self { file: OwnedFd::from(client_socket).into(), deadline: Instant::now() + timeout },
            tpm_socket,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ebusy_is_retried_and_only_until_the_deadline() {
        let open_with = |deadline, results: [rustix::io::Result<()>; 3]| {
            let mut results = results.into_iter();
            retry_while_busy(deadline, || results.next().unwrap())
        };
        let (now, busy) = (Instant::now(), Err(Errno::BUSY));
        let later = now + Duration::from_hours(1);
        assert_eq!(open_with(later, [busy, busy, Ok(())]), Ok(()));
        assert_eq!(open_with(later, [busy, Err(Errno::ACCESS), Ok(())]), Err(Errno::ACCESS));
        assert_eq!(open_with(now, [busy, Ok(()), Ok(())]), busy);
    }
}
