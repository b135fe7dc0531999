//! Checks the invariants of the counter's parsers on arbitrary input.

mod tpm;

use std::io;
use std::sync::{Arc, Mutex};

use sluicebox_counter::tpm::Tcti;
use sluicebox_counter::{AuthKey, DATA_SIZE, Medium, MonotonicCounter, Rpmb};
pub use tpm::fuzz_tpm_responses;

const KEY: AuthKey = [0x4b; 32];
const FINAL_COUNT: u64 = 3;

/// Decodes `input` as overwrites and truncations of a counter file. The result must be rejected,
/// blank, or in one of its last two states, from which it must be able to advance.
pub fn fuzz_counter_file(input: &[u8]) {
    let memory = MemoryMedium::default();
    let mut counter = Rpmb::new(memory.clone());
    counter.program(&KEY).unwrap();
    (0..FINAL_COUNT)
        .for_each(|count| counter.advance(&KEY, count, &build_payload(count + 1)).unwrap());
    let mut file = memory.contents();

    for &[low, high, kind, value] in input.as_chunks().0 {
        let offset = usize::from(u16::from_le_bytes([low, high])) % (file.len() + 1);
        match kind {
            u8::MAX => file.resize(offset + usize::from(value), 0),
            _ => file[offset..].iter_mut().take(1 << (kind % 14)).for_each(|byte| *byte = value),
        }
    }
    let mut counter = Rpmb::new(MemoryMedium::from_bytes(file));
    if let Ok(Some(reading)) = counter.read(&KEY) {
        assert!([FINAL_COUNT - 1, FINAL_COUNT].contains(&reading.count));
        assert_eq!(*reading.data, build_payload(reading.count));
        counter.advance(&KEY, reading.count, &build_payload(9)).unwrap();
        assert_eq!(*counter.read(&KEY).unwrap().unwrap().data, build_payload(9));
    }
}

/// Checks that if `text` parses as a TCTI, its printed form parses as the same kind of TCTI.
pub fn fuzz_tcti(text: &str) {
    if let Ok(tcti) = text.parse::<Tcti>() {
        let reparsed = tcti.to_string().parse::<Tcti>();
        assert_eq!(
            reparsed.map(|it| std::mem::discriminant(&it)),
            Ok(std::mem::discriminant(&tcti))
        );
    }
}

fn build_payload(count: u64) -> [u8; DATA_SIZE] {
    [count as u8; DATA_SIZE]
}

#[derive(Clone, Default)]
struct MemoryMedium(Arc<Mutex<Vec<u8>>>);

impl MemoryMedium {
    fn from_bytes(bytes: Vec<u8>) -> Self {
        Self(Arc::new(Mutex::new(bytes)))
    }

    fn contents(&self) -> Vec<u8> {
        self.0.lock().unwrap().clone()
    }
}

impl Medium for MemoryMedium {
    fn read_durable(&mut self) -> io::Result<Vec<u8>> {
        Ok(self.contents())
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut contents = self.0.lock().unwrap();
        let mut file = io::Cursor::new(&mut *contents);
        file.set_position(offset);
        io::Write::write_all(&mut file, bytes)
    }

    fn sync(&mut self) -> io::Result<()> {
        Ok(())
    }
}
