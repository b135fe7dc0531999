//! An offset-based wrapper of the `nbd` crate's client, which shares no code with the server.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use nbd::client::{NbdExt, handshake};

use crate::data::MIB;
use crate::wait::TEST_TIMEOUT;

const MAX_PAYLOAD_SIZE: usize = 32 * MIB;

type Connection = nbd::client::NbdClient<UnixStream>;

/// A connection to one export. Dropping it closes the socket without `NBD_CMD_DISC`.
pub struct NbdClient {
    connection: Connection,
    /// The size of the export in bytes, as of the handshake.
    pub size: usize,
}

impl NbdClient {
    /// Connects to the default export.
    pub fn connect(socket_path: &Path) -> Self {
        Self::connect_to_export(socket_path, "")
    }

    /// Connects to the export named `export_name`.
    pub fn connect_to_export(socket_path: &Path, export_name: &str) -> Self {
        let mut stream = UnixStream::connect(socket_path).unwrap();
        stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        stream.set_write_timeout(Some(TEST_TIMEOUT)).unwrap();
        let export = handshake(&mut stream, export_name.as_bytes()).unwrap();
        Self { connection: Connection::new(stream, &export), size: export.size as usize }
    }

    /// Reads `length` bytes at `offset`, in requests of at most 32 MiB.
    pub fn read(&mut self, offset: usize, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        let connection = self.seek_to(offset)?;
        for payload in bytes.chunks_mut(MAX_PAYLOAD_SIZE) {
            connection.read_exact(payload)?;
        }
        Ok(bytes)
    }

    /// Writes `bytes` at `offset`, in requests of at most 32 MiB. Does not flush.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let connection = self.seek_to(offset)?;
        bytes.chunks(MAX_PAYLOAD_SIZE).try_for_each(|payload| connection.write_all(payload))
    }

    /// Sends one trim request, so `length` must be less than 4 GiB.
    pub fn trim(&mut self, offset: usize, length: usize) -> io::Result<()> {
        assert!(u32::try_from(length).is_ok(), "length is {length}, expected less than 4 GiB");
        self.seek_to(offset)?.trim(length)
    }

    /// Sends a flush request.
    pub fn flush(&mut self) -> io::Result<()> {
        self.connection.flush()
    }

    /// Writes `bytes` at `offset` and flushes. Panics if either request fails.
    #[track_caller]
    pub fn write_and_flush(&mut self, offset: usize, bytes: &[u8]) {
        self.write(offset, bytes).unwrap();
        self.flush().unwrap();
    }

    /// Asserts that a read at `offset` returns `expected`.
    #[track_caller]
    pub fn assert_contents(&mut self, offset: usize, expected: &[u8]) {
        let actual = self.read(offset, expected.len()).unwrap();
        if actual != expected {
            let index = (0..actual.len()).find(|&index| actual[index] != expected[index]).unwrap();
            let (actual, expected) = (actual[index], expected[index]);
            panic!("the byte at offset {} is {actual}, expected {expected}", offset + index);
        }
    }

    fn seek_to(&mut self, offset: usize) -> io::Result<&mut Connection> {
        self.connection.seek(SeekFrom::Start(offset as u64))?;
        Ok(&mut self.connection)
    }
}
