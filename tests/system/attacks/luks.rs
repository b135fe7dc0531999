//! LUKS as the disk format, for comparison.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use rustix::fs::OFlags;
use sluicebox_test_support::{
    FLAKE_SIZE, KillOnDrop, MIB, NbdClient, Sandbox, find_changed_blocks, generate_bytes,
    wait_until,
};

use super::disk_format::{DISK_SIZE, Disk, DiskFormat, IMAGE, KEY, Layout, REMOVED_KEY};

const HEADERS_END: usize = 2 * MIB;
const LUKS1_HEADER_SIZE: usize = 592;
const LUKS2_HEADER_SIZE: usize = 16 << 10;
const KDF: &str = "--pbkdf pbkdf2 --pbkdf-force-iterations 1000";
const MAPPING: &str = "attacked";

pub enum Luks {
    /// LUKS1 with AES-XTS, served by nbdkit's filter.
    UnderNbdkit,
    /// LUKS2 with AES-XTS and HMAC-SHA256, mapped by the kernel. It needs root.
    WithIntegrity,
}

/// Runs without a shell, which is slow to start in the guest. The error is the exit status.
fn run_cryptsetup(sandbox: &Sandbox, arguments: &str) -> Result<(), i32> {
    let mut command = sandbox.create_command("cryptsetup");
    command.env("DM_DISABLE_UDEV", "1").arg("--batch-mode").args(arguments.split_whitespace());
    let output = command.output().unwrap();
    println!("$ cryptsetup {arguments}\n{}", String::from_utf8_lossy(&output.stderr));
    if output.status.success() { Ok(()) } else { Err(output.status.code().unwrap()) }
}

impl DiskFormat for Luks {
    fn format(&self, sandbox: &Sandbox, key: &str) {
        let (extra_size, options) = match self {
            Self::UnderNbdkit => (0, "--type luks1"),
            // Space for the tags and the journal.
            Self::WithIntegrity => (2 * MIB, "--integrity hmac-sha256 --sector-size 4096"),
        };
        let image = File::create(sandbox.path(IMAGE)).unwrap();
        image.set_len((HEADERS_END + extra_size + DISK_SIZE) as u64).unwrap();
        let offset = HEADERS_END / 512;
        run_cryptsetup(
            sandbox,
            &format!("luksFormat {options} {KDF} --offset {offset} {IMAGE} {key}"),
        )
        .unwrap();
    }

    fn replace_key(&self, sandbox: &Sandbox) {
        let change = format!("luksChangeKey {KDF} -S 0 --key-file {REMOVED_KEY} {IMAGE} {KEY}");
        run_cryptsetup(sandbox, &change).unwrap();
    }

    fn change_header(&self, sandbox: &Sandbox) {
        run_cryptsetup(sandbox, &format!("luksUUID --uuid {} {IMAGE}", uuid::Uuid::new_v4()))
            .unwrap();
    }

    fn open<'a>(&self, sandbox: &'a Sandbox, key: &str) -> Result<Box<dyn Disk + 'a>, i32> {
        Ok(match self {
            Self::UnderNbdkit => Box::new(NbdkitDisk::open(sandbox, key)?),
            Self::WithIntegrity => {
                Box::new(MappedDevice::open(sandbox, &format!("--key-file {key}"))?)
            }
        })
    }

    fn get_layout(&self, sandbox: &Sandbox) -> Layout {
        let plain = Layout { headers_end: HEADERS_END, data: HEADERS_END, ..Layout::default() };
        if let Self::UnderNbdkit = self {
            return Layout { headers: Vec::from([0..LUKS1_HEADER_SIZE; 1]), ..plain };
        }
        // Without the journal, a write changes only its own block and the block of its tag.
        let options = format!("--key-file {KEY} --integrity-no-journal");
        let mut disk = Box::new(MappedDevice::open(sandbox, &options).unwrap());
        let before = sandbox.read_file(IMAGE);
        disk.write_and_flush(0, &generate_bytes(0, FLAKE_SIZE)).unwrap();
        let changed = find_changed_blocks(&before, &sandbox.read_file(IMAGE));
        disk.close();
        let [tags, data] = <[_; 2]>::try_from(changed).unwrap().map(|block| block * FLAKE_SIZE);
        Layout {
            headers: vec![0..LUKS2_HEADER_SIZE, LUKS2_HEADER_SIZE..2 * LUKS2_HEADER_SIZE],
            // After dm-integrity's superblock.
            journal: Some(HEADERS_END + FLAKE_SIZE..tags),
            leaf_slots: vec![tags],
            data,
            ..plain
        }
    }

    fn relabel_cipher(&self, _: &Sandbox, copy: &mut [u8]) {
        let (old, new): (&[u8], &[u8]) = match self {
            Self::UnderNbdkit => (b"xts-plain64", b"cbc-plain64"),
            Self::WithIntegrity => (b"xts-plain64\"", b"xts-benbi\"  "),
        };
        // LUKS2 names the keyslots' ciphers first, and then the data's.
        let label = copy.windows(old.len()).rposition(|bytes| bytes == old).unwrap();
        copy[label..][..new.len()].copy_from_slice(new);
    }

    /// LUKS1 has no checksum. LUKS2's is the SHA-256 of the copy with the checksum field zeroed.
    fn update_checksum(&self, sandbox: &Sandbox, copy: &mut [u8]) {
        const CHECKSUM: Range<usize> = 448..480;
        if let Self::WithIntegrity = self {
            copy[CHECKSUM].fill(0);
            sandbox.write_file("header", copy);
            let printed = sandbox.run_successfully("sha256sum header").stdout;
            for (index, byte) in copy[CHECKSUM].iter_mut().enumerate() {
                *byte = u8::from_str_radix(&printed[2 * index..][..2], 16).unwrap();
            }
        }
    }
}

struct NbdkitDisk {
    client: NbdClient,
    _server: KillOnDrop,
}

impl NbdkitDisk {
    fn open(sandbox: &Sandbox, key: &str) -> Result<Self, i32> {
        let _ = ["nbd.sock", "nbdkit.pid"].map(|name| fs::remove_file(sandbox.path(name)));
        let mut command = sandbox.create_command("nbdkit");
        command.args(["--foreground", "--log=null", "--unix=nbd.sock", "--pidfile=nbdkit.pid"]);
        command.args(["--filter=luks", "file", IMAGE, &format!("passphrase=+{key}")]);
        let server = KillOnDrop::new(command.spawn().unwrap());
        wait_until("nbdkit to start", || sandbox.path("nbdkit.pid").exists());
        // The filter reads the header only when a client connects.
        match sandbox.run_script("nbdinfo --size $uri").status.unwrap() {
            0 => {
                Ok(Self { client: NbdClient::connect(&sandbox.path("nbd.sock")), _server: server })
            }
            status => Err(status),
        }
    }
}

impl Disk for NbdkitDisk {
    fn read(&mut self, offset: usize, length: usize) -> io::Result<Vec<u8>> {
        self.client.read(offset, length)
    }

    fn write_and_flush(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.client.write(offset, bytes)?;
        self.client.flush()
    }

    fn close(self: Box<Self>) {}
}

/// A mapped device, opened with `O_DIRECT` so that the kernel verifies each read.
struct MappedDevice<'a> {
    sandbox: &'a Sandbox,
    device: File,
}

impl<'a> MappedDevice<'a> {
    fn open(sandbox: &'a Sandbox, options: &str) -> Result<Self, i32> {
        run_cryptsetup(sandbox, &format!("open {options} {IMAGE} {MAPPING}"))?;
        let mut options = File::options();
        options.read(true).write(true).custom_flags(OFlags::DIRECT.bits() as i32);
        Ok(Self { sandbox, device: options.open(format!("/dev/mapper/{MAPPING}")).unwrap() })
    }
}

/// Calls `action` with a buffer of `length` bytes that is aligned for direct I/O.
fn call_with_aligned_buffer<T>(length: usize, action: impl FnOnce(&mut [u8]) -> T) -> T {
    let mut allocation = vec![0; length + FLAKE_SIZE];
    let start = allocation.as_ptr().align_offset(FLAKE_SIZE);
    action(&mut allocation[start..][..length])
}

impl Disk for MappedDevice<'_> {
    fn read(&mut self, offset: usize, length: usize) -> io::Result<Vec<u8>> {
        call_with_aligned_buffer(length, |buffer| {
            self.device.read_exact_at(buffer, offset as u64).map(|()| buffer.to_vec())
        })
    }

    fn write_and_flush(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        call_with_aligned_buffer(bytes.len(), |buffer| {
            buffer.copy_from_slice(bytes);
            self.device.write_all_at(buffer, offset as u64)
        })?;
        self.device.sync_data()
    }

    fn close(self: Box<Self>) {
        drop(self.device);
        run_cryptsetup(self.sandbox, &format!("close {MAPPING}")).unwrap();
    }
}
