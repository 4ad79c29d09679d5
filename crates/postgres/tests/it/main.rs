//! The PostgreSQL store against real servers.

mod checkpoint_commit;
mod conformance;
mod connections;
mod delivery_queries;
mod notifications;
mod opening;
mod poolers;
mod publish_function;
mod repositories;
mod schema;
mod sealing;
mod sql_ascii;
mod support;
mod transactions;
mod upgrade;
mod views;
