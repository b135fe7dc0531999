//! `status --prometheus`.

use sluicebox_test_support::{FLAKE_SIZE, Sandbox};

#[test]
fn metrics_match_the_status_and_escape_label_values() {
    let sandbox = Sandbox::with_volume("8M");
    let server = sandbox.start_server();
    let mut disk = server.connect();
    disk.write_and_flush(0, &[1; 3 * FLAKE_SIZE]);
    sandbox.run_successfully(r#"sluicebox region add disk.img 'a"\b' --size 1M"#);
    let status = server.get_status();
    let (uuid, image, cipher) = (&status["uuid"], &status["image"], &status["cipher"]);
    let volume = format!("image={image},uuid={uuid}");
    for target in ["", "disk.img"] {
        let metrics = sandbox.run_successfully(&format!("sluicebox status {target} --prometheus"));
        metrics.assert_output_contains("# TYPE sluicebox_integrity_errors_total counter\n");
        metrics.assert_output_contains(&format!("sluicebox_commits_total{{{volume}}} "));
        for (name, number) in [
            ("served", 1),
            ("failed", 0),
            ("read_only", 0),
            ("connections", 1),
            ("integrity_errors_total", 0),
            ("size_bytes", status["size"].as_u64().unwrap()),
        ] {
            metrics.assert_output_contains(&format!("sluicebox_{name}{{{volume}}} {number}\n"));
        }
        metrics
            .assert_output_contains(&format!("sluicebox_flakes{{cipher={cipher},{volume}}} 3\n"));
        let region = format!(r#"{{image={image},region="a\"\\b",uuid={uuid}}}"#);
        metrics.assert_output_contains(&format!("sluicebox_region_size_bytes{region} 1048576\n"));
        metrics.assert_output_contains(&format!("sluicebox_region_sweeping{region} 0\n"));
    }
    server.stop();
    sandbox
        .run_successfully("sluicebox status disk.img $open --prometheus")
        .assert_output_contains(&format!("served{{{volume}}} 0"));
}
