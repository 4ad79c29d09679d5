//! The Redis Streams bus of the sendoff transactional outbox, for Redis 6.2 or later and Valkey.
//!
//! Events are entries of one stream, or of one for each partition, with plain fields that any language can read or
//! write. Each subscriber is a consumer group.
//!
//! Start at [`RedisBus`]; `docs/redis.md` in the repository describes the keys and the format.

mod bus;
mod cluster;
mod connection;
mod dead_letters;
mod entry;
mod error;
mod group;
mod identity;
mod in_flight;
mod keys;
mod lag;
mod layout;
mod page;
mod partition;
mod partition_replica;
mod publish;
mod reader;
mod receipts;
mod receiver;
mod scripts;
mod settings;
mod stall;
mod stream_kind;
mod subscription;
mod topology;

pub use bus::RedisBus;
pub use redis;
