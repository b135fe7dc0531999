//! A QEMU machine that runs a script of `tests/guest/scenarios` under Debian's Linux kernel.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::paths::{get_source_path, get_target_tmp_directory};
use crate::sandbox::{Sandbox, quote_path};

const SCENARIO_TIMEOUT: Duration = Duration::from_secs(400);
/// The options from `mitigations` on only save time under emulation.
const KERNEL_OPTIONS: &str = "console=ttyS0 quiet panic=-1 \
    mitigations=off cryptomgr.notests init_on_alloc=0 rcupdate.rcu_expedited=1";
/// swtpm exits when QEMU disconnects.
const START_TPM: &str = "swtpm socket --tpm2 --tpmstate dir=. --ctrl type=unixio,path=tpm.ctrl \
    --terminate --daemon";
const TPM_OPTIONS: &str = "-chardev socket,id=tpm,path=tpm.ctrl \
    -tpmdev emulator,id=tpm,chardev=tpm -device tpm-tis,tpmdev=tpm";

/// An emulated machine with two disks: `/dev/vda` is new at each boot, and `/dev/vdb` persists.
pub struct Guest {
    /// Its directory `shared` is the guest's `/run/test`, and its file `spare.raw` is `/dev/vdb`.
    pub sandbox: Sandbox,
    /// The value of QEMU's `-cpu` option.
    pub cpu: &'static str,
    /// Whether the machine has a TPM 2.0, which swtpm emulates.
    pub has_tpm: bool,
}

impl Guest {
    /// Builds the kernel and initramfs unless they are cached, and creates the guest's files.
    pub fn new() -> Self {
        let mut build = Command::new(get_source_path("tests/guest/build"));
        let output = build.arg(get_cache_directory()).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "tests/guest/build failed: {stderr}");

        let sandbox = Sandbox::new();
        sandbox.run_successfully(&format!(
            "mkdir shared
            cp -rL bin {}/{{common.sh,scenarios}} shared
            truncate --size 17G spare.raw",
            quote_path(&get_source_path("tests/guest"))
        ));
        Self { sandbox, cpu: "max", has_tpm: false }
    }

    /// Gives the guest the `ON_DEMAND_MODULES` of `tests/guest/build`, for `load_modules`.
    pub fn share_on_demand_modules(&self) {
        let modules = quote_path(&get_cache_directory().join("on-demand"));
        self.sandbox.run_successfully(&format!("cp -a {modules} shared"));
    }

    /// Runs `scenario` with the additional `kernel_options`, and asserts that it succeeds.
    pub fn boot(&self, scenario: &str, kernel_options: &str) {
        let script = self.build_boot_script(scenario, kernel_options);
        let output = self.sandbox.run_script_with_timeout(SCENARIO_TIMEOUT, &script);
        assert_eq!(output.status, Some(0), "the guest did not power off");
        output.assert_output_contains("guest: exit status 0");
        assert!(!output.stdout.contains("Ordering cycle"), "systemd found an ordering cycle");
    }

    /// Runs `scenario`, and kills QEMU as soon as `should_kill` returns true for the console output
    /// so far. The guest loses its page cache. Returns every complete line of the console output.
    pub fn boot_and_kill(&self, scenario: &str, should_kill: impl Fn(&str) -> bool) -> String {
        let script = format!("echo $$ >qemu.pid\n{}", self.build_boot_script(scenario, ""));
        let mut command = self.sandbox.create_command("timeout");
        command.arg(SCENARIO_TIMEOUT.as_secs().to_string()).args(["bash", "-euc", &script]);
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        let (mut console, mut line, mut is_killed) = (String::new(), String::new(), false);
        while output.read_line(&mut line).unwrap() > 0 && line.ends_with('\n') {
            print!("{line}");
            console.extend(line.drain(..));
            if !is_killed && should_kill(&console) {
                let pid = String::from_utf8(self.sandbox.read_file("qemu.pid")).unwrap();
                let pid = Pid::from_raw(pid.trim().parse().unwrap()).unwrap();
                kill_process(pid, Signal::KILL).unwrap();
                is_killed = true;
            }
        }
        child.wait().unwrap();
        assert!(is_killed, "the guest exited before `should_kill` returned true");
        console
    }

    /// Returns a script that ends with an `exec` of QEMU.
    fn build_boot_script(&self, scenario: &str, kernel_options: &str) -> String {
        let (cache, cpu) = (quote_path(&get_cache_directory()), self.cpu);
        let share = "local,readonly=on,security_model=none,multidevs=remap";
        let disk = "if=virtio,format=raw,cache=unsafe";
        let (start_tpm, tpm_options) =
            if self.has_tpm { (START_TPM, TPM_OPTIONS) } else { ("", "") };
        // `vmlinux` boots faster, but finds no ACPI tables on a machine with a TPM and `mem=`.
        let is_default_machine = !self.has_tpm && kernel_options.is_empty();
        let has_vmlinux = get_cache_directory().join("vmlinux").exists();
        let kernel = if is_default_machine && has_vmlinux { "vmlinux" } else { "vmlinuz" };
        format!(
            "echo 'source /run/test/scenarios/{scenario}.sh' >shared/job
            qemu-img create -q -f raw scratch.raw 4G
            {start_tpm}
            exec qemu-system-x86_64 -accel tcg -cpu {cpu} -smp 2 -m 1G -nic none \
                -nodefaults -display none -serial stdio -no-reboot {tpm_options} \
                -kernel {cache}/{kernel} -initrd {cache}/initramfs \
                -append '{KERNEL_OPTIONS} {kernel_options}' \
                -virtfs {share},mount_tag=root,path=/ -virtfs {share},mount_tag=test,path=shared \
                -drive {disk},file=scratch.raw -drive {disk},file=spare.raw"
        )
    }
}

fn get_cache_directory() -> PathBuf {
    get_target_tmp_directory().join("guest")
}
