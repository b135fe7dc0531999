//! Overwrites the traces in this directory: `cargo test --test record_traces`.

use sluicebox_test_support::{Guest, get_source_path, quote_path};

#[test]
fn record_traces() {
    let guest = Guest::new();
    guest.boot("record-traces", "");
    let traces = quote_path(&get_source_path("benches/traces"));
    guest.sandbox.run_successfully(&format!("tar --extract --file spare.raw --directory {traces}"));
}
