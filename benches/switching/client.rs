//! An NBD client for short runs.
//!
//! A difference of 3% is measurable only if both servers see the same noise, so they alternate many
//! times per second. fio's startup takes longer than one such batch.

use std::io::{BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use sluicebox_bench_support::process;
use sluicebox_bench_support::volume::{FIRST_REGION, ServedVolume};

const REQUEST_MAGIC: u32 = 0x2560_9513;
const IDLE_PERIOD: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, PartialEq)]
pub enum Command {
    Read = 0,
    Write = 1,
    Flush = 3,
}

#[derive(Clone, Copy)]
pub struct Pattern {
    length: u64,
    depth: usize,
    is_random: bool,
    /// The number of bytes in one batch.
    pub batch_size: u64,
}

pub const SEQUENTIAL: Pattern =
    Pattern { length: 1 << 20, depth: 4, is_random: false, batch_size: 32 << 20 };
pub const RANDOM: Pattern =
    Pattern { length: 4 << 10, depth: 32, is_random: true, batch_size: 8 << 20 };

pub struct Client<'a> {
    disk: &'a ServedVolume,
    stream: BufReader<UnixStream>,
    size: u64,
}

impl<'a> Client<'a> {
    pub fn connect(disk: &'a ServedVolume) -> Result<Self> {
        let mut stream = UnixStream::connect(disk.server.socket_path("nbd"))?;
        let size = nbd::client::handshake(&mut stream, FIRST_REGION.as_bytes())?.size;
        Ok(Self { disk, stream: BufReader::new(stream), size })
    }

    /// Sends one batch of `command` requests, and returns its duration in seconds. The offsets depend
    /// only on `pattern` and `batch_index`. A write batch ends with a flush, and the call then waits,
    /// unmeasured, until the server is idle.
    pub fn run_batch(
        &mut self,
        command: Command,
        pattern: Pattern,
        batch_index: u64,
    ) -> Result<f64> {
        let Pattern { length, depth, is_random, batch_size } = pattern;
        let (request_count, slot_count) = (batch_size / length, self.size / length);
        let mut random = StdRng::seed_from_u64(batch_index);
        let offsets = Vec::from_iter(
            (batch_index * request_count..(batch_index + 1) * request_count).map(|index| {
                length
                    * if is_random {
                        random.random_range(0..slot_count)
                    } else {
                        index % slot_count
                    }
            }),
        );
        let mut payload = vec![0x5a; length as usize];
        let seconds = process::measure_seconds(|| {
            for step in 0..offsets.len() + depth {
                if step >= depth {
                    self.receive_reply(if command == Command::Read {
                        &mut payload
                    } else {
                        &mut []
                    })?;
                }
                if let Some(&offset) = offsets.get(step) {
                    self.send_request(command, offset, &payload)?;
                }
            }
            if command == Command::Write {
                self.send_request(Command::Flush, 0, &[])?;
                self.receive_reply(&mut [])?;
            }
            Ok(())
        })?;
        while command == Command::Write && self.is_server_busy()? {}
        Ok(seconds)
    }

    fn is_server_busy(&self) -> Result<bool> {
        let before = self.disk.server.read_usage()?;
        sleep(IDLE_PERIOD);
        Ok(self.disk.server.read_usage()? != before)
    }

    fn send_request(&mut self, command: Command, offset: u64, payload: &[u8]) -> Result<()> {
        let header: [&[u8]; 5] = [
            &REQUEST_MAGIC.to_be_bytes(),
            &(command as u32).to_be_bytes(),
            &[0; 8],
            &offset.to_be_bytes(),
            &(payload.len() as u32).to_be_bytes(),
        ];
        let stream = self.stream.get_mut();
        stream.write_all(&header.concat())?;
        Ok(stream.write_all(if command == Command::Write { payload } else { &[] })?)
    }

    fn receive_reply(&mut self, payload: &mut [u8]) -> Result<()> {
        let mut header = [0; 16];
        self.stream.read_exact(&mut header)?;
        ensure!(
            header[4..8] == [0; 4],
            "the reply's error field is {:?}, expected 0",
            &header[4..8]
        );
        Ok(self.stream.read_exact(payload)?)
    }
}
