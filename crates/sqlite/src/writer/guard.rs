//! Keeps the application's SQL from ending the store's transaction, or from running outside it.

use rusqlite::{
    Connection,
    hooks::{AuthAction, AuthContext, Authorization},
};
use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

#[derive(Default)]
struct Flags {
    is_application_sql: AtomicBool,
    is_rolled_back: AtomicBool,
}

pub(super) struct TransactionGuard {
    flags: Arc<Flags>,
}

impl TransactionGuard {
    pub(super) fn install(connection: &mut Connection) -> rusqlite::Result<Self> {
        let flags = Arc::new(Flags::default());
        let [on_prepare, on_commit, on_rollback] = [flags.clone(), flags.clone(), flags.clone()];
        connection.authorizer(Some(move |context: AuthContext<'_>| {
            let is_denied = on_prepare.is_application_sql.load(Relaxed) && controls_transaction(&context.action);
            if is_denied { Authorization::Deny } else { Authorization::Allow }
        }))?;
        // After `INSERT OR ROLLBACK`, each further statement would commit by itself.
        connection.commit_hook(Some(move || on_commit.is_application_sql.load(Relaxed)))?;
        connection.rollback_hook(Some(move || on_rollback.is_rolled_back.store(true, Relaxed)))?;
        Ok(Self { flags })
    }

    pub(super) fn set_application_sql(&self, is_application_sql: bool) {
        self.flags.is_application_sql.store(is_application_sql, Relaxed);
    }

    /// Whether a whole transaction was rolled back since the last call.
    pub(super) fn take_rollback(&self) -> bool {
        self.flags.is_rolled_back.swap(false, Relaxed)
    }
}

fn controls_transaction(action: &AuthAction<'_>) -> bool {
    match action {
        AuthAction::Transaction { .. } => true,
        AuthAction::Savepoint { savepoint_name, .. } => savepoint_name.to_ascii_lowercase().starts_with("sendoff_"),
        _ => false,
    }
}
