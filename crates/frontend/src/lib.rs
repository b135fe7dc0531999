//! The protocol-independent parts of a front end, which serves a block device to clients.
//!
//! | Type | Purpose |
//! |---|---|
//! | [`BufferPool`] | Bounds the payload memory of all connections |
//! | [`ConnectionThread`] | Runs connections |
//! | [`WorkerPool`] | Runs blocking device calls |
//! | [`FlushBatcher`] | Lets queued requests share one device flush |
//! | [`WriteThrottle`] | Delays write replies while the device has a backlog |
//! | [`ClientRegistry`] | Lists the connected clients |

#![forbid(unsafe_code)]

mod buffer_pool;
mod client_registry;
mod flush_batcher;
mod gauge;
mod semaphore;
mod threads;
mod write_throttle;

pub use buffer_pool::{BufferPool, PoolHandle, PooledBuffer};
pub use client_registry::{ClientInfo, ClientRegistration, ClientRegistry};
pub use flush_batcher::FlushBatcher;
pub use gauge::Gauge;
pub use semaphore::acquire_permits;
pub use threads::{ConnectionThread, Spawner, Task, WorkerHandle, WorkerPool};
pub use write_throttle::WriteThrottle;
