//! The rules for a driver's transaction, for each driver on a real database.

mod drivers;
mod postgres;
mod sqlite;
