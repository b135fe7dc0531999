//! A temporary directory, and shell scripts that run in it.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde_json::Value;
use tempfile::TempDir;

use crate::paths::get_program_path;
use crate::wait::TEST_TIMEOUT;

/// The directory of the default counters, relative to the sandbox.
const COUNTER_DIRECTORY: &str = "state/sluicebox";

/// A temporary directory that is the working, home, state and runtime directory of its commands.
///
/// Commands have `sluicebox` on their `PATH`, and these variables:
/// - `$open`: the key options, which name the file `key`;
/// - `$kdf`: options for fast key derivation;
/// - `$uri`: the NBD URI of the sandbox's server.
///
/// A `name` parameter is a path relative to the sandbox.
pub struct Sandbox {
    directory: TempDir,
}

impl Sandbox {
    /// Creates a sandbox with a key file and no volume.
    pub fn new() -> Self {
        let sandbox = Self { directory: tempfile::tempdir().unwrap() };
        for name in ["bin", "home", "run", "state"] {
            DirBuilder::new().mode(0o700).create(sandbox.path(name)).unwrap();
        }
        symlink(get_program_path(), sandbox.path("bin/sluicebox")).unwrap();
        sandbox.write_file("key", b"a key for tests");
        sandbox
    }

    /// Creates a sandbox with a new volume in `disk.img`. `size` is the value of `--size`.
    pub fn with_volume(size: &str) -> Self {
        let sandbox = Self::new();
        sandbox.run_successfully(&format!("sluicebox format disk.img --size {size} $open $kdf"));
        sandbox
    }

    /// The absolute path of `name`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Returns the contents of the file `name`.
    pub fn read_file(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Creates the file `name`, or truncates and overwrites it in place.
    pub fn write_file(&self, name: &str, contents: &[u8]) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// Returns the number of bytes that the host file system has allocated to the file `name`.
    pub fn get_allocated_bytes(&self, name: &str) -> usize {
        fs::metadata(self.path(name)).unwrap().blocks() as usize * 512
    }

    /// Inverts the byte at `offset` of the file `name`.
    pub fn flip_byte(&self, name: &str, offset: usize) {
        let file = File::options().read(true).write(true).open(self.path(name)).unwrap();
        let mut byte = [0];
        file.read_exact_at(&mut byte, offset as u64).unwrap();
        file.write_all_at(&[!byte[0]], offset as u64).unwrap();
    }

    /// Asserts that the sandbox's top directory has none of the `.sluicebox-*` files in which
    /// commands stage their output.
    #[track_caller]
    pub fn assert_no_temporary_files(&self) {
        for entry in fs::read_dir(&self.directory).unwrap() {
            let name = entry.unwrap().file_name().into_string().unwrap();
            assert!(!name.starts_with(".sluicebox-"), "the temporary file {name} was not removed");
        }
    }

    /// Returns the path of the default counter of `image`, relative to the sandbox.
    #[track_caller]
    pub fn get_counter_path(&self, image: &str) -> String {
        let info = self.run_successfully(&format!("sluicebox info {image} --json")).parse_json();
        format!("{COUNTER_DIRECTORY}/{}.rpmb", info["uuid"].as_str().unwrap())
    }

    /// Returns the contents of every regular file in the default counter directory, by absolute path.
    pub fn read_counters(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let entries = fs::read_dir(self.path(COUNTER_DIRECTORY)).into_iter().flatten();
        let paths = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
        paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
    }

    /// Calls `action` with `{host}.state` as the state directory, and so with that host's counters.
    pub fn run_on_host<T>(&self, host: &str, action: impl FnOnce() -> T) -> T {
        let (state, host_state) = (self.path("state"), self.path(&format!("{host}.state")));
        fs::create_dir_all(&host_state).unwrap();
        let exchange_directories =
            || renameat_with(CWD, &state, CWD, &host_state, RenameFlags::EXCHANGE).unwrap();
        exchange_directories();
        let result = action();
        exchange_directories();
        result
    }

    /// Returns a command for `program` with the sandbox's environment. Only `PATH` is inherited.
    pub fn create_command(&self, program: &str) -> Command {
        let root = self.directory.path().display();
        let path = std::env::var("PATH").unwrap();
        let mut command = Command::new(program);
        command
            .current_dir(&self.directory)
            .stdin(Stdio::null())
            .env_clear()
            .env("PATH", format!("{root}/bin:{path}:/usr/sbin:/sbin"))
            .env("HOME", self.path("home"))
            .env("TMPDIR", self.path("run"))
            .env("XDG_RUNTIME_DIR", self.path("run"))
            .env("XDG_STATE_HOME", self.path("state"))
            .env("open", "--key-file key")
            .env("kdf", "--kdf-memory 8M --kdf-iterations 1")
            .env("uri", format!("nbd+unix:///?socket={root}/nbd.sock"));
        command
    }

    /// Runs `script` in bash until its first failing command, or until `timeout`.
    /// Asserts that no program in it panicked.
    pub fn run_script_with_timeout(&self, timeout: Duration, script: &str) -> ScriptOutput {
        let output = self
            .create_command("timeout")
            .args(["--kill-after=5", &timeout.as_secs().to_string()])
            .args(["bash", "-euo", "pipefail", "-c", script])
            .output()
            .unwrap();
        let output = ScriptOutput {
            status: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        };
        // The test harness shows this transcript if the test fails.
        println!("$ {script}\n{}{}", output.stdout, output.stderr);
        assert!(!output.stderr.contains("panicked"), "a program in `{script}` panicked");
        output
    }

    /// Runs `script` with [`TEST_TIMEOUT`], and accepts any exit status.
    pub fn run_script(&self, script: &str) -> ScriptOutput {
        self.run_script_with_timeout(TEST_TIMEOUT, script)
    }

    /// Runs `script`, and asserts that it exits with `expected_status`.
    #[track_caller]
    pub fn assert_exit_status(&self, expected_status: i32, script: &str) -> ScriptOutput {
        let output = self.run_script(script);
        assert_eq!(output.status, Some(expected_status), "the exit status of `{script}`");
        output
    }

    /// Runs `script`, and asserts that it exits with status 0.
    #[track_caller]
    pub fn run_successfully(&self, script: &str) -> ScriptOutput {
        self.assert_exit_status(0, script)
    }

    /// Runs `script`, and asserts that it exits with `expected_status` and does not create, change
    /// or remove `disk.img` or any default counter.
    #[track_caller]
    pub fn assert_files_unchanged(&self, expected_status: i32, script: &str) -> ScriptOutput {
        let read_files = || (fs::read(self.path("disk.img")).ok(), self.read_counters());
        let before = read_files();
        let output = self.assert_exit_status(expected_status, script);
        assert!(read_files() == before, "`{script}` changed disk.img or a counter");
        output
    }

    /// Like [`assert_files_unchanged`](Self::assert_files_unchanged), and also asserts that
    /// `script` prints a message to standard error.
    #[track_caller]
    pub fn assert_rejected(&self, expected_status: i32, script: &str) -> ScriptOutput {
        let output = self.assert_files_unchanged(expected_status, script);
        assert!(!output.stderr.is_empty(), "`{script}` printed no error message");
        output
    }

    /// Returns the output of `sluicebox status --json` for `disk.img`, which may be served or closed.
    #[track_caller]
    pub fn get_status(&self) -> Value {
        self.run_successfully("sluicebox status disk.img $open --json").parse_json()
    }

    /// Returns the output of `sluicebox key list --json` for `disk.img`, opened with `key_options`.
    #[track_caller]
    pub fn list_keys(&self, key_options: &str) -> Value {
        let script = format!("sluicebox key list disk.img --json {key_options}");
        self.run_successfully(&script).parse_json()
    }
}

/// The exit status and output of a script.
pub struct ScriptOutput {
    /// The exit status, or `None` if a signal killed the script.
    pub status: Option<i32>,
    /// Standard output, with invalid UTF-8 replaced.
    pub stdout: String,
    /// Standard error, with invalid UTF-8 replaced.
    pub stderr: String,
}

impl ScriptOutput {
    /// Asserts that standard output or standard error contains `expected`, ignoring letter case.
    #[track_caller]
    pub fn assert_output_contains(&self, expected: &str) -> &Self {
        let output = format!("{}{}", self.stdout, self.stderr).to_lowercase();
        assert!(output.contains(&expected.to_lowercase()), "the output lacks `{expected}`");
        self
    }

    /// Parses standard output as JSON.
    #[track_caller]
    pub fn parse_json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

/// Quotes `text` as one word of a shell script.
pub fn quote_word(text: &str) -> String {
    shlex::try_quote(text).unwrap().into_owned()
}

/// Quotes `path`, which must be UTF-8, as one word of a shell script.
pub fn quote_path(path: &Path) -> String {
    quote_word(path.to_str().unwrap())
}
