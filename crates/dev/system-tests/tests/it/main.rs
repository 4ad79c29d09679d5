//! sendoff through its public API on every adapter, including crashes, outages and restores of real servers and
//! processes.
//!
//! No test asserts on speed. One about speed asserts on its cause, and deadlines only end a hang.

#![cfg(unix)]

mod dead_letter_hook;
mod handler_forms;
mod read_your_writes;
mod support;
mod test_app_sql;

mod batches;
mod bus_crashes;
mod bus_handlers;
mod bus_outages;
mod bus_replicas;
mod cancellation;
mod commit_batching;
mod connections;
mod decorated_store;
mod delays;
mod delivery_states;
mod deploys;
mod due_order;
mod emptied_tables;
mod expiry;
mod order_changes;
mod supervision;
// It reads peak memory from /proc.
mod backfills;
mod bus;
mod cancel;
mod checkpoints;
mod cleanup;
mod dead_letters;
mod erase;
mod fairness;
#[cfg(target_os = "linux")]
mod filtered_reads;
mod growth;
mod health;
mod held_rows;
mod history;
mod idempotent_publish;
mod inbox;
mod joined;
mod kept_events;
mod leases;
mod limits;
mod logical_replication;
mod loop_history;
mod lost_seals;
mod migrations;
mod order;
mod order_modes;
mod outbox;
mod poison;
mod publishing;
mod rebuild;
mod redis_bus;
mod redis_failover;
mod relay;
mod relay_in_process;
mod relay_redis;
mod request_ids;
mod retention;
mod retention_policy;
mod retries;
mod routing;
mod savepoints;
mod scale_out;
mod search;
mod slow_keys;
mod sqlite;
mod status;
mod steering;
mod telemetry;
mod tenant_pauses;
mod test_app;
mod throttling;
mod trail;
mod transact;
mod transaction_safety;
mod transactional;
mod transactions;
mod upgrade;
mod versions;
