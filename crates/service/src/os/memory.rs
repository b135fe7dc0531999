//! Computes the memory that this process can allocate without being killed.

use std::fs;
use std::path::Path;

use rustix::process::{Resource, getrlimit};

/// The file names of the memory controller in one version of cgroups.
struct CgroupVersion {
    /// As `/proc/self/cgroup` lists it, and as it is mounted under `/sys/fs/cgroup`.
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The keys in `memory.stat` that count page cache, which the kernel can reclaim.
    cache: [&'static str; 2],
}

const CGROUP_VERSIONS: [CgroupVersion; 2] = [
    CgroupVersion {
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        cache: ["active_file", "inactive_file"],
    },
    CgroupVersion {
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
];

/// The minimum of the machine's available memory, the unused part of each cgroup limit, and the
/// unused part of the resource limits.
pub fn count_available_bytes() -> u64 {
    let machine = find_value(&read_or_empty("/proc/meminfo"), "MemAvailable:").map(|kib| kib << 10);
    let cgroups =
        count_cgroup_remainder(Path::new("/sys/fs/cgroup"), &read_or_empty("/proc/self/cgroup"));
    [machine, cgroups].into_iter().flatten().fold(count_mappable_bytes(), u64::min)
}

/// The address space that `RLIMIT_AS` and `RLIMIT_DATA` still allow, whether or not it is resident.
pub fn count_mappable_bytes() -> u64 {
    let address_space = count_rlimit_remainder(Resource::As, "VmSize:");
    let data = count_rlimit_remainder(Resource::Data, "VmData:");
    [address_space, data].into_iter().flatten().min().unwrap_or(u64::MAX)
}

fn count_rlimit_remainder(resource: Resource, usage_key: &str) -> Option<u64> {
    let limit = getrlimit(resource).current?;
    Some(limit.saturating_sub(find_value(&read_or_empty("/proc/self/status"), usage_key)? << 10))
}

/// The smallest unused limit among the cgroups in `memberships` and their ancestors. A cgroup whose
/// files are missing is skipped: it lacks the controller, or is outside the container's mount.
fn count_cgroup_remainder(mount: &Path, memberships: &str) -> Option<u64> {
    let count_remainder = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let is_listed = |name| controllers.split(',').any(|controller| controller == name);
        let version = CGROUP_VERSIONS.iter().find(|version| is_listed(version.controller))?;
        let root = mount.join(controllers);
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| version.count_remainder(&root.join(group))).min()
    };
    memberships.lines().filter_map(count_remainder).min()
}

impl CgroupVersion {
    fn count_remainder(&self, group: &Path) -> Option<u64> {
        let read_number = |name| read_or_empty(group.join(name)).trim().parse::<u64>().ok();
        let limit = read_number(self.limit)?;
        let statistics = read_or_empty(group.join("memory.stat"));
        let cache: u64 = self.cache.iter().filter_map(|name| find_value(&statistics, name)).sum();
        Some(limit.saturating_sub(read_number(self.usage).unwrap_or(0).saturating_sub(cache)))
    }
}

fn read_or_empty(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn find_value(table: &str, name: &str) -> Option<u64> {
    table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count_remainder(memberships: &str, files: &[(&str, &str)]) -> Option<u64> {
        let mount = tempfile::tempdir().unwrap();
        for (name, contents) in files {
            let path = mount.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, contents).unwrap();
        }
        count_cgroup_remainder(mount.path(), memberships)
    }

    #[test]
    fn an_ancestors_limit_applies_and_page_cache_counts_as_available() {
        let files = [
            ("a/b/memory.max", "max\n"),
            ("a/memory.max", "1000\n"),
            ("a/memory.current", "900\n"),
            ("a/memory.stat", "anon 300\ninactive_file 400\nactive_file 200\n"),
        ];
        assert_eq!(count_remainder("0::/a/b\n", &files), Some(700));
    }

    #[test]
    fn a_version_1_limit_is_found_from_inside_a_container() {
        let files =
            [("memory/memory.limit_in_bytes", "500\n"), ("memory/memory.usage_in_bytes", "20\n")];
        assert_eq!(count_remainder("5:cpu:/\n4:memory:/docker/abc\n0::/\n", &files), Some(480));
    }

    #[test]
    fn no_limit_is_not_a_limit_of_zero() {
        assert_eq!(count_remainder("0::/\n", &[("memory.max", "max\n")]), None);
    }
}
