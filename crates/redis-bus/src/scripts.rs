//! The steps that have to be atomic. Each script is described in its own file.

use redis::Script;
use std::sync::LazyLock;

macro_rules! script {
    ($($file:literal),+) => {
        LazyLock::new(|| Script::new(concat!($(include_str!(concat!("scripts/", $file, ".lua"))),+)))
    };
}

pub(crate) static APPEND: LazyLock<Script> = script!("append");
pub(crate) static CREATE_LAYOUT: LazyLock<Script> = script!("create_layout");
pub(crate) static MEASURE_LAG: LazyLock<Script> = script!("streams", "measure_lag");
pub(crate) static LIST_EVENT_IDS: LazyLock<Script> = script!("streams", "list_event_ids");
pub(crate) static TRIM_STREAM: LazyLock<Script> = script!("streams", "trim_stream");
pub(crate) static REPLAY: LazyLock<Script> = script!("streams", "replay");

pub(crate) static JOIN: LazyLock<Script> = script!("streams", "group", "join");
pub(crate) static HEARTBEAT: LazyLock<Script> = script!("streams", "group", "heartbeat");
pub(crate) static RECLAIM_PENDING: LazyLock<Script> = script!("streams", "group", "batch", "order", "reclaim_pending");
pub(crate) static READ_NEW: LazyLock<Script> = script!("streams", "group", "batch", "order", "read_new");
pub(crate) static READ_PENDING: LazyLock<Script> = script!("streams", "group", "batch", "read_pending");
pub(crate) static SAVE_STATES: LazyLock<Script> = script!("streams", "group", "save_states");
pub(crate) static DEFER_ENTRIES: LazyLock<Script> = script!("streams", "group", "defer_entries");
pub(crate) static DEAD_LETTER: LazyLock<Script> = script!("streams", "group", "dead_letter");
pub(crate) static IS_IDLE: LazyLock<Script> = script!("streams", "group", "is_idle");
pub(crate) static LEAVE: LazyLock<Script> = script!("streams", "group", "leave");
pub(crate) static UNSUBSCRIBE: LazyLock<Script> = script!("streams", "group", "unsubscribe");
