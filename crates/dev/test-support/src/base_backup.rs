//! Physical backups of a [`Postgres`] cluster.

use crate::{
    Postgres,
    program::{or_panic, postgres_tool, run},
    psql,
};
use std::fs;

const BACKUP_DIRECTORY: &str = "base-backup";

impl Postgres {
    /// Copies the running cluster with `pg_basebackup`. Panics if an earlier copy has not been restored.
    pub fn create_base_backup(&self) {
        let mut command = self.server.unprivileged(postgres_tool("pg_basebackup"));
        command.args(["-w", "-d", &self.url(), "-D", BACKUP_DIRECTORY]);
        command.args(["--checkpoint=fast", "--wal-method=fetch", "--no-sync", "--no-manifest"]);
        or_panic(run(&mut command, ""));
    }

    /// Crashes the server and starts it from the [base backup](Self::create_base_backup), on the same port.
    ///
    /// Clients see a failover to a standby that lacks every commit after the backup.
    pub fn restore_base_backup(&mut self) {
        self.crash();
        let data_directory = self.server.directory().join("data");
        fs::remove_dir_all(&data_directory).expect("the data directory can be deleted");
        fs::rename(self.server.directory().join(BACKUP_DIRECTORY), &data_directory).expect("a base backup exists");
        // Recovery would otherwise spend seconds on an fsync of each copied file.
        fs::write(data_directory.join("postgresql.auto.conf"), "fsync = off\n").expect("the configuration is writable");
        self.restart();
        psql(&self.url(), "alter system reset fsync; select pg_reload_conf()");
    }
}
