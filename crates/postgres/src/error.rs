//! The driver's errors, classified by what the caller does next.

use crate::schema::VERSION;
use sendoff_core::{BoxError, Conflict, StoreError};
use sqlx::{Error, error::DatabaseError, postgres::PgConnectOptions};
use std::borrow::Borrow;

/// The server's error without its detail and context, which may quote a row.
#[derive(Debug, thiserror::Error)]
#[error("{message} (SQLSTATE {code})")]
struct ServerError {
    code: String,
    message: String,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot connect to PostgreSQL at {address}; check that it is running, and the host and port in the URL")]
struct ConnectError {
    address: String,
    source: Error,
}

fn get_sqlstate(error: &Error) -> String {
    error.as_database_error().and_then(|error| error.code()).unwrap_or_default().into_owned()
}

/// The server's refusal of one of the store's statements. `code` is its SQLSTATE.
pub fn convert_server_error(code: &str, message: &str) -> StoreError {
    // No such schema, table, column, function or type.
    if matches!(code, "3F000" | "42P01" | "42703" | "42883" | "42704") {
        return StoreError::SchemaBehind { found: 0, required: VERSION, schema: None };
    }
    classify_sqlstate(code)(Box::new(ServerError { code: code.to_owned(), message: message.to_owned() }))
}

/// sqlx's error for one of the store's statements, which a library on top of sqlx may have wrapped.
pub fn convert_sqlx_error(error: impl Borrow<Error> + Into<BoxError>) -> StoreError {
    let inner = error.borrow();
    match inner.as_database_error() {
        Some(server_error) => convert_server_error(&get_sqlstate(inner), server_error.message()),
        None => classify_error(inner)(error.into()),
    }
}

/// For one of the store's own statements.
pub(crate) fn convert_statement_error(error: Error) -> StoreError {
    convert_sqlx_error(error)
}

/// For a commit, which also runs the application's deferred constraints. It keeps the driver's error for a downcast.
pub(crate) fn convert_commit_error(error: Error) -> StoreError {
    classify_error(&error)(error.into())
}

fn classify_sqlstate(code: &str) -> fn(BoxError) -> StoreError {
    match code {
        "25P01" | "25P02" => |_| StoreError::RolledBack,
        // Lock timeout, serialization failure, deadlock, statement timeout, too many connections.
        "55P03" | "40001" | "40P01" | "57014" | "53300" => StoreError::Busy,
        // Read-only, `idle_in_transaction_session_timeout`, `transaction_timeout`.
        "25006" | "25P03" | "25P04" => StoreError::Unavailable,
        // The classes for connections, resources, shutdown and I/O.
        code if matches!(code.get(..2), Some("08" | "53" | "57" | "58")) => StoreError::Unavailable,
        _ => StoreError::Rejected,
    }
}

fn classify_error(error: &Error) -> fn(BoxError) -> StoreError {
    match error {
        Error::Database(_) => classify_sqlstate(&get_sqlstate(error)),
        Error::PoolTimedOut => StoreError::Busy,
        Error::Io(_) | Error::Tls(_) | Error::Protocol(_) | Error::PoolClosed => StoreError::Unavailable,
        Error::ColumnDecode { .. } | Error::Decode(_) => StoreError::Corrupt,
        _ => StoreError::Rejected,
    }
}

pub(crate) fn is_unique_violation(error: &StoreError) -> bool {
    let StoreError::Rejected(cause) = error else { return false };
    cause.downcast_ref::<ServerError>().is_some_and(|server_error| server_error.code == "23505")
}

pub(crate) fn classify_conflict(error: &(dyn std::error::Error + 'static)) -> Option<Conflict> {
    if let Some(Error::PoolTimedOut) = error.downcast_ref() {
        return Some(Conflict::PoolTimeout);
    }
    let code = match error.downcast_ref::<ServerError>() {
        Some(server_error) => server_error.code.as_str().into(),
        // This is the source of a `sqlx::Error`, and can be downcast even if a wrapper hides that one's type.
        None => error.downcast_ref::<Box<dyn DatabaseError>>()?.code()?,
    };
    match &*code {
        "40P01" => Some(Conflict::Deadlock),
        "55P03" => Some(Conflict::LockTimeout),
        "40001" => Some(Conflict::Serialization),
        _ => None,
    }
}

/// For a connection that could not be made.
pub(crate) fn convert_connect_error(error: Error, options: &PgConnectOptions) -> StoreError {
    let address = match options.get_socket() {
        Some(directory) => directory.display().to_string(),
        None => format!("{}:{}", options.get_host(), options.get_port()),
    };
    // The driver's message quotes the character.
    if matches!(&error, Error::Configuration(cause) if cause.to_string().contains("saslprep")) {
        return StoreError::Misconfigured(format!(
            "the user name or password for PostgreSQL at {address} has a character that sqlx refuses in SCRAM \
             authentication, such as a tab or an emoji; change it"
        ));
    }
    let Some(message) = error.as_database_error().map(|server_error| server_error.message()) else {
        return match (get_tls_cause(&error), error) {
            (Some(cause), _) => StoreError::Misconfigured(format!(
                "TLS with PostgreSQL at {address} failed: {cause}; check `sslmode`, `sslrootcert`, `sslcert` \
                 and `sslkey`"
            )),
            (None, Error::PoolTimedOut) => StoreError::Unavailable(
                format!(
                    "connecting to PostgreSQL at {address} timed out; check that it is running, and below its \
                     `max_connections`"
                )
                .into(),
            ),
            (None, source) => StoreError::Unavailable(Box::new(ConnectError { address, source })),
        };
    };
    // PgBouncer gives every error the same code.
    let code = get_sqlstate(&error);
    let remedy = if code == "3D000" || message.starts_with("no such database") {
        "create it with `createdb`, or correct its name in the URL"
    } else if ["pg_hba.conf", "certificate", "SSL required"].iter().any(|part| message.contains(part)) {
        "check the user, `sslmode` and `sslcert` against the server's authentication rules"
    } else if code.starts_with("28") || message.ends_with("authentication failed") {
        "check the user and password in the URL"
    } else if matches!(&*code, "22023" | "42601" | "42602" | "42704")
        || (message.contains("startup parameter") && message.contains("options"))
    {
        // The server's message quotes the value.
        return StoreError::Misconfigured(format!(
            "PostgreSQL at {address} refused the connection parameter `options` (SQLSTATE {code})"
        ));
    } else {
        return convert_statement_error(error);
    };
    StoreError::Misconfigured(format!("PostgreSQL at {address} says: {message}; {remedy}"))
}

fn get_tls_cause(error: &Error) -> Option<String> {
    match error {
        Error::Tls(cause) | Error::Configuration(cause) => Some(cause.to_string()),
        // rustls reports a failed handshake as an I/O error.
        Error::Io(error) => error.get_ref()?.downcast_ref().map(describe_tls_error),
        _ => None,
    }
}

/// Adds the remedy for certificates that OpenSSL accepts and rustls does not.
pub(crate) fn describe_tls_error(error: &rustls::Error) -> String {
    match error {
        rustls::Error::InvalidCertificate(rustls::CertificateError::Other(_)) => format!(
            "{error}; the server's certificate must be X.509 version 3, have a subjectAltName and not be a CA, so \
             reissue it if it is not"
        ),
        _ => error.to_string(),
    }
}
