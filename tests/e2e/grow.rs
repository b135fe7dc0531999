//! `grow` on served and closed volumes.

use sluicebox_test_support::{MIB, Sandbox, generate_bytes};

#[test]
fn a_served_volume_grows_while_a_client_is_connected() {
    let sandbox = Sandbox::with_volume("4M");
    let server = sandbox.start_server();
    let (mut old, data) = (server.connect(), generate_bytes(1, 4 * MIB));
    old.write_and_flush(0, &data);
    sandbox.run_successfully("sluicebox region add disk.img behind --size 1M");
    sandbox.run_successfully("sluicebox mirror add disk.img chacha20-poly1305 --wait");
    sandbox
        .run_successfully("sluicebox grow disk.img --size 1T")
        .assert_output_contains("main: 1.00 TiB");

    let mut new = server.connect();
    assert_eq!(new.size, 1 << 40);
    new.assert_contents(4 * MIB, &vec![0; MIB]);
    new.write_and_flush((1 << 40) - 4 * MIB, &data);
    old.assert_contents(0, &data);
    sandbox.run_successfully("sluicebox verify disk.img");
    server.kill();
    sandbox.run_session(|disk| disk.assert_contents((1 << 40) - 4 * MIB, &data));
}

#[test]
fn a_region_of_a_closed_image_grows_by_a_relative_size_and_never_shrinks() {
    let sandbox = Sandbox::with_volume("1M");
    sandbox.run_successfully("sluicebox region add disk.img Second --size 1M $open");
    sandbox.run_successfully("sluicebox grow disk.img --region second --size ' +1.5m' $open");
    sandbox.run_successfully("sluicebox grow disk.img --size 1M $open");
    sandbox
        .assert_exit_status(1, "sluicebox grow disk.img --size 512K $open")
        .assert_output_contains("cannot shrink");
    sandbox
        .assert_exit_status(1, "sluicebox grow disk.img --size 129T $open")
        .assert_output_contains("128 TiB");
    sandbox
        .assert_exit_status(1, "sluicebox grow disk.img --size 2M --region third $open")
        .assert_output_contains("no region");
    sandbox.assert_rejected(1, "sluicebox grow disk.img --size=-1M $open");
    let status = sandbox.get_status();
    assert_eq!(status["regions"][0]["size"], MIB);
    assert_eq!(status["regions"][1]["size"], 5 * MIB / 2);
}
