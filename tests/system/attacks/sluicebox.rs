//! Sluicebox as the disk format, through its binary.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use sluicebox_cipher::CipherId;
use sluicebox_storage::FileStorage;
use sluicebox_test_support::{NUGGET_SIZE, NbdClient, Sandbox, Server, update_header_checksum};
use sluicebox_volume::Image;

use super::disk_format::{DISK_SIZE, Disk, DiskFormat, IMAGE, Identity, KEY, Layout, REMOVED_KEY};
use super::history::Snapshot;

/// The volume's cipher, and the one that it is relabelled as.
pub const CIPHER: CipherId = CipherId::AEGIS_256X;
pub const OTHER_CIPHER: CipherId = CipherId::CHACHA20_POLY1305;

pub struct Sluicebox;

impl Sluicebox {
    /// Like [`DiskFormat::open`], with `options` for `sluicebox serve`.
    pub fn open_with_options<'a>(
        sandbox: &'a Sandbox,
        options: &str,
    ) -> Result<Box<dyn Disk + 'a>, i32> {
        let before = Snapshot::take(sandbox);
        let server = sandbox
            .try_start_server("", "--socket nbd.sock", &format!("disk.img {options}"))
            .inspect_err(|_| {
                assert!(
                    Snapshot::take(sandbox) == before,
                    "a rejected open changed the image or a counter"
                )
            })?;
        Ok(Box::new(ServedVolume { client: server.connect(), server }))
    }
}

impl DiskFormat for Sluicebox {
    fn format(&self, sandbox: &Sandbox, key: &str) {
        sandbox.run_successfully(&format!(
            "sluicebox format disk.img --force --size {DISK_SIZE} --cipher {CIPHER} \
            --key-file {key} $kdf"
        ));
    }

    fn replace_key(&self, sandbox: &Sandbox) {
        sandbox.run_successfully(&format!(
            "sluicebox key add disk.img --key-file {REMOVED_KEY} --new-key-file {KEY}
            sluicebox key remove disk.img first $open"
        ));
    }

    /// Adoption rewrites the header, which records the volume's previous counters.
    fn change_header(&self, sandbox: &Sandbox) {
        let counter_path = sandbox.get_counter_path(IMAGE);
        sandbox
            .run_successfully(&format!("rm {counter_path}; sluicebox adopt disk.img $open --yes"));
    }

    fn open<'a>(&self, sandbox: &'a Sandbox, key: &str) -> Result<Box<dyn Disk + 'a>, i32> {
        Self::open_with_options(sandbox, &format!("--key-file {key}"))
    }

    fn get_identity(&self, sandbox: &Sandbox) -> Option<Identity> {
        let info = sandbox.run_successfully("sluicebox info disk.img --json").parse_json();
        let uuid = info["uuid"].as_str().unwrap().to_owned();
        Some(Identity { uuid, counter_path: sandbox.get_counter_path(IMAGE) })
    }

    fn get_layout(&self, sandbox: &Sandbox) -> Layout {
        let storage = FileStorage::unlocked(File::open(sandbox.path(IMAGE)).unwrap()).unwrap();
        let geometry = Image::peek(Arc::new(storage)).unwrap().geometry;
        let to_usize_range = |bytes: Range<u64>| bytes.start as usize..bytes.end as usize;
        let (records, leaves) = (
            to_usize_range(geometry.record_ring_bytes()),
            to_usize_range(geometry.leaf_area_bytes(0)),
        );
        assert_eq!(
            geometry.extent_bytes(3).start - geometry.extent_bytes(0).start,
            3 * NUGGET_SIZE as u64
        );
        Layout {
            headers: geometry.header_bytes().map(to_usize_range).into(),
            headers_end: records.start,
            journal: Some(records.start..to_usize_range(geometry.data_ring_bytes()).end),
            records: Some(records),
            nodes: Some(to_usize_range(geometry.node_area_bytes(0))),
            leaf_slots: vec![leaves.start, leaves.start.midpoint(leaves.end)],
            data: to_usize_range(geometry.extent_bytes(0)).start,
        }
    }

    /// The label is the byte whose change makes `info` name the other cipher.
    fn relabel_cipher(&self, sandbox: &Sandbox, copy: &mut [u8]) {
        let is_label = |offset: usize| {
            let mut forged = copy.to_vec();
            forged[offset] = OTHER_CIPHER.number();
            update_header_checksum(&mut forged);
            sandbox.write_file("forged.img", &forged);
            let info = sandbox.run_successfully("sluicebox info forged.img --json || true");
            info.stdout.contains(&OTHER_CIPHER.to_string())
        };
        let label =
            (0..copy.len()).find(|&offset| copy[offset] == CIPHER.number() && is_label(offset));
        copy[label.expect("no byte of the header selects the cipher")] = OTHER_CIPHER.number();
    }

    fn update_checksum(&self, _: &Sandbox, copy: &mut [u8]) {
        update_header_checksum(copy);
    }
}

struct ServedVolume<'a> {
    client: NbdClient,
    server: Server<'a>,
}

impl Disk for ServedVolume<'_> {
    fn read(&mut self, offset: usize, length: usize) -> io::Result<Vec<u8>> {
        self.client.read(offset, length).inspect_err(|error| assert_eq!(error.to_string(), "EIO"))
    }

    fn write_and_flush(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.client.write(offset, bytes)?;
        self.client.flush()
    }

    fn trim(&mut self, offset: usize, length: usize) -> io::Result<()> {
        self.client.trim(offset, length)?;
        self.client.flush()
    }

    fn close(self: Box<Self>) {
        self.server.stop();
    }

    fn kill(self: Box<Self>) {
        self.server.kill();
    }
}
