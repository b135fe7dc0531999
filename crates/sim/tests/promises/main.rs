//! Tests of the engine's promises, on simulated storage.

mod backups;
mod cache;
mod counters;
mod crashes;
mod damage;
mod growth;
mod host;
mod keys;
mod mirrors;
mod races;
mod regions;
mod rekey;
mod sizes;
mod storage_errors;
mod support;
mod switching;
mod threads;
mod verification;
