//! Kills every process of a PostgreSQL server, so that the write-ahead log in its buffers is lost.

use crate::{Postgres, program::or_panic, program::run};
use rustix::process::{Pid, Signal, kill_process};
use std::process::Command;

/// A server that accepts no new connection, and that is killed when this is dropped, without first having to list its
/// processes. Its postmaster is stopped, so none of their ids can be reused.
pub struct PendingKill<'a> {
    postgres: &'a mut Postgres,
    children: Vec<Pid>,
}

impl Postgres {
    /// Stops the WAL writer, so that an asynchronous commit stays in memory until a synchronous one follows it.
    pub fn freeze_wal_writer(&self) {
        send_signal(&self.list_children("walwriter"), Signal::STOP);
    }

    /// Dropping the result sends SIGKILL to every backend and background process, and then ends the postmaster.
    pub fn prepare_kill(&mut self) -> PendingKill<'_> {
        self.server.send_signal(Signal::STOP);
        PendingKill { children: self.list_children("."), postgres: self }
    }

    /// The postmaster's children whose titles match `pattern`.
    fn list_children(&self, pattern: &str) -> Vec<Pid> {
        let postmaster = self.server.get_process_id().expect("the server is running").to_string();
        let ids = or_panic(run(Command::new("pgrep").args(["-P", &postmaster, "-f", pattern]), ""));
        ids.lines().filter_map(|id| Pid::from_raw(id.parse().ok()?)).collect()
    }
}

impl Drop for PendingKill<'_> {
    fn drop(&mut self) {
        send_signal(&self.children, Signal::KILL);
        // The postmaster holds no data. It reaps its children and frees their shared memory.
        self.postgres.server.send_signal(Signal::QUIT);
        self.postgres.server.stop(Signal::CONT);
    }
}

fn send_signal(processes: &[Pid], signal: Signal) {
    for &process in processes {
        // The only failure is that it has ended by itself.
        kill_process(process, signal).ok();
    }
}
