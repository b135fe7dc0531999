//! Memory locking, which keeps keys out of swap.
//!
//! Stored keys are locked individually. Derived keys and cipher states are on the stack, and the
//! default `RLIMIT_MEMLOCK` of 8 MiB does not cover the stacks of all threads. So code that uses a
//! key runs on a stack from a small shared pool of locked stacks.

use std::num::NonZero;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::{io, mem, thread};

use corosensei::stack::{DefaultStack, Stack};
use rustix::mm::{MlockAllFlags, mlockall};

const STACK_BYTES: usize = 192 << 10;

static HAS_UNLOCKED_KEY: AtomicBool = AtomicBool::new(false);
static IS_ALL_MEMORY_LOCKED: AtomicBool = AtomicBool::new(false);
static STACKS: LazyLock<StackPool> = LazyLock::new(StackPool::new);

/// Whether every key so far, stored or derived, has been in locked memory.
pub fn are_keys_locked() -> bool {
    !HAS_UNLOCKED_KEY.load(Relaxed)
}

/// Locks every page of the process, present and future, as it is first used.
/// Fails if `RLIMIT_MEMLOCK` is below the size of the address space that is mapped now.
pub fn lock_all_memory() -> io::Result<()> {
    mlockall(MlockAllFlags::CURRENT | MlockAllFlags::FUTURE | MlockAllFlags::ONFAULT)?;
    IS_ALL_MEMORY_LOCKED.store(true, Relaxed);
    Ok(())
}

/// Keeps pages locked in memory until it is dropped.
pub struct KeyLock(Option<region::LockGuard>);

impl KeyLock {
    /// Locks the pages that hold `value`. After a failure, [`are_keys_locked`] returns false.
    pub fn new<T: ?Sized>(value: &T) -> Self {
        let lock = region::lock((&raw const *value).cast::<u8>(), size_of_val(value)).ok();
        HAS_UNLOCKED_KEY.fetch_or(lock.is_none() && size_of_val(value) > 0, Relaxed);
        Self(lock)
    }
}

impl Drop for KeyLock {
    fn drop(&mut self) {
        // `mlock` calls do not nest, so unlocking would undo `lock_all_memory` for these pages.
        if IS_ALL_MEMORY_LOCKED.load(Relaxed) {
            mem::forget(self.0.take());
        }
    }
}

/// Calls `work` on a locked stack, and blocks while all stacks are in use. Not reentrant: a nested
/// call can deadlock.
pub fn run_on_locked_stack<T>(work: impl FnOnce() -> T) -> T {
    // Shuttle runs its threads on one real one, which must not wait for a stack.
    match if cfg!(shuttle) { None } else { STACKS.take() } {
        Some(mut lease) => corosensei::on_stack(
            lease.0.as_mut().expect("the lease holds its stack until it is dropped"),
            work,
        ),
        None => work(),
    }
}

struct StackPool {
    state: Mutex<PoolState>,
    returned: Condvar,
}

struct PoolState {
    idle: Vec<DefaultStack>,
    stack_count: usize,
    /// Lowered to `stack_count` when a stack cannot be mapped or locked.
    max_stack_count: usize,
    waiter_count: usize,
}

/// Returns its stack to the pool on drop.
struct StackLease(Option<DefaultStack>);

impl StackPool {
    fn new() -> Self {
        // More than one per core, because a thread can be preempted or block on the counter while
        // it holds a stack.
        let max_stack_count = 8 + thread::available_parallelism().map_or(1, NonZero::get);
        let state =
            PoolState { idle: Vec::new(), stack_count: 0, max_stack_count, waiter_count: 0 };
        Self { state: Mutex::new(state), returned: Condvar::new() }
    }

    fn lock_state(&self) -> MutexGuard<'_, PoolState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Blocks until a stack is idle. Returns `None` if no stack can be locked at all.
    fn take(&self) -> Option<StackLease> {
        let mut state = self.lock_state();
        while state.idle.is_empty() {
            if state.stack_count < state.max_stack_count {
                match map_locked_stack() {
                    Some(stack) => {
                        state.idle.push(stack);
                        state.stack_count += 1;
                    }
                    None => state.max_stack_count = state.stack_count,
                }
            } else if state.stack_count == 0 {
                HAS_UNLOCKED_KEY.store(true, Relaxed);
                return None;
            } else {
                state.waiter_count += 1;
                state = self.returned.wait(state).unwrap_or_else(PoisonError::into_inner);
                state.waiter_count -= 1;
            }
        }
        Some(StackLease(state.idle.pop()))
    }
}

impl Drop for StackLease {
    fn drop(&mut self) {
        let mut state = STACKS.lock_state();
        state.idle.extend(self.0.take());
        // `notify_one` makes a system call even without waiters.
        if state.waiter_count > 0 {
            STACKS.returned.notify_one();
        }
    }
}

/// The stack is never unlocked: it holds copies of keys for the life of the process.
fn map_locked_stack() -> Option<DefaultStack> {
    let stack = DefaultStack::new(STACK_BYTES).ok()?;
    let lowest = std::ptr::without_provenance::<u8>(stack.base().get() - STACK_BYTES);
    mem::forget(region::lock(lowest, STACK_BYTES).ok()?);
    Some(stack)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_locked(address: usize) -> bool {
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let parse_range = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
        };
        let is_before = |line: &&str| !parse_range(line).is_some_and(|it| it.contains(&address));
        let flags = maps.lines().skip_while(is_before).find(|line| line.starts_with("VmFlags"));
        flags.unwrap().split(' ').any(|flag| flag == "lo")
    }

    #[test]
    fn locals_are_in_locked_memory_with_more_threads_than_stacks() {
        let get_local_address = || {
            let local = [0_u8; 32];
            thread::yield_now();
            std::hint::black_box(&raw const local).addr()
        };
        assert!(!is_locked(get_local_address()));
        thread::scope(|scope| {
            for _ in 0..100 {
                scope.spawn(|| assert!(is_locked(run_on_locked_stack(get_local_address))));
            }
        });
    }
}
