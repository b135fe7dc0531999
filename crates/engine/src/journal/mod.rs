//! The transaction journal: a ring of commit records, and a ring for the data of small overwrites.

pub mod chain;
pub mod reader;
pub mod ring;
pub mod space;
