//! An application with its own rusqlite. It compiles only if sendoff resolves to the same one.

const _: () = assert!(rusqlite::ffi::SQLITE_VERSION_NUMBER >= 3_051_003, "this SQLite has the WAL-reset bug");

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut connection = rusqlite::Connection::open("app.db")?;
    let sendoff = sendoff::sqlite::from_connection(&connection)?;
    let transaction = connection.transaction()?;
    sendoff.publish_on_commit_blocking(&transaction, sendoff::Envelope::new("order.placed", &7)?)?;
    Ok(transaction.commit()?)
}
