//! The URLs of sqlx (`sqlite:`), and the URIs of SQLite itself and Prisma (`file:`).
//!
//! No error repeats a URL or a parameter's value: either may hold a password or an encryption key.

use crate::database::{OpenOptions, create_in_memory_error};
use percent_encoding::percent_decode_str;
use sendoff_core::StoreError;
use std::{borrow::Cow, path::Path, time::Duration};

type Result<T> = std::result::Result<T, StoreError>;

/// They configure the connections of the application that shares the URL.
const IGNORED_PARAMETERS: [&str; 5] =
    ["cache", "connection_limit", "pool_timeout", "max_connection_lifetime", "max_idle_connection_lifetime"];

pub(crate) fn parse(url: &str) -> Result<OpenOptions> {
    let url = url.trim_end_matches(['\r', '\n']);
    let (location, query) = url.split_once('?').unwrap_or((url, ""));
    let mut options = match location.split_once(':') {
        // As in sqlx, there is no host: everything before the `?` is a file name.
        Some((scheme, name)) if scheme.eq_ignore_ascii_case("sqlite") => {
            let name = name.trim_prefix("//");
            if name.split('/').next().is_some_and(|authority| authority.contains(':') && authority.contains('@')) {
                return Err(create_error("a SQLite URL has no user name or password; use sqlite://PATH"));
            }
            parse_file_name(Path::new(&*decode(name)?))?
        }
        Some(("file", _)) => return parse_file_uri(url),
        _ => return Err(create_error("a SQLite URL has the form sqlite://PATH or file:PATH")),
    };
    apply_query(&mut options, query)?;
    Ok(options)
}

/// As in SQLite, a name that starts with `file:` is a URI, and any other is a path.
pub(crate) fn parse_file_name(name: &Path) -> Result<OpenOptions> {
    let Some(uri) = name.to_str().filter(|name| name.starts_with("file:")) else { return Ok(OpenOptions::new(name)) };
    // Version 0.1.0 took the URI for a path. Opening another file would abandon the events in that one.
    if name.is_file() {
        return Err(create_error(
            "the path starts with `file:`, so it is a URI, but a file with that literal name exists; \
             rename the file, or put ./ before the path",
        ));
    }
    parse_file_uri(uri)
}

fn parse_file_uri(uri: &str) -> Result<OpenOptions> {
    let (path, query) = uri.trim_prefix("file:").split_once('?').unwrap_or((uri.trim_prefix("file:"), ""));
    let mut path = remove_fragment(path);
    if let Some(authority_and_path) = path.strip_prefix("//") {
        path = authority_and_path.trim_prefix("localhost");
        if !path.starts_with('/') {
            return Err(create_error("a file: URI has no host; use file:PATH, or file:///PATH for an absolute path"));
        }
    }
    if cfg!(windows) && path.get(2..3) == Some(":") {
        path = path.trim_prefix('/');
    }
    let mut options = OpenOptions::new(&*decode(path)?);
    apply_query(&mut options, query)?;
    Ok(options)
}

fn apply_query(options: &mut OpenOptions, query: &str) -> Result<()> {
    for parameter in query.split('&').map(remove_fragment).filter(|parameter| !parameter.is_empty()) {
        let (name, value) = (parameter.split_once('='))
            .ok_or_else(|| create_error("each parameter of a SQLite URL has the form NAME=VALUE"))?;
        apply_parameter(options, &decode(name)?, &decode(value)?)?;
    }
    Ok(())
}

fn apply_parameter(options: &mut OpenOptions, name: &str, value: &str) -> Result<()> {
    match (name, value) {
        ("mode", "rwc") => options.create = true,
        ("mode", "rw") => options.create = false,
        ("mode", "memory") | ("vfs", "memdb") => return Err(create_in_memory_error()),
        ("mode", _) => return Err(create_error("sendoff writes to its database; use mode=rwc or mode=rw in the URL")),
        ("busy_timeout", _) => options.busy_timeout = parse_timeout(name, value, 1, "milliseconds")?,
        // Prisma's name for it.
        ("socket_timeout", _) => options.busy_timeout = parse_timeout(name, value, 1000, "seconds")?,
        ("immutable" | "nolock", "0" | "false" | "no" | "off") | ("vfs", "unix" | "win32") => {}
        ("immutable" | "nolock" | "vfs", _) => {
            return Err(create_error(&format!(
                "sendoff writes to its database with SQLite's default VFS and locking; remove {name} from the URL"
            )));
        }
        _ if IGNORED_PARAMETERS.contains(&name) => {}
        _ => {
            // Any other text may be a misplaced value.
            let is_identifier = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            let name = if is_identifier && name.len() <= 32 { format!(" {name:?}") } else { String::new() };
            return Err(create_error(&format!("unknown parameter{name} in the SQLite URL; use mode or busy_timeout")));
        }
    }
    Ok(())
}

/// SQLite's limit is `i32::MAX` milliseconds.
fn parse_timeout(name: &str, value: &str, millis_per_unit: u64, unit: &str) -> Result<Duration> {
    let maximum = i32::MAX as u64 / millis_per_unit;
    let count = value.parse::<u64>().ok().filter(|count| *count <= maximum);
    let count = count.ok_or_else(|| create_error(&format!("{name} must be from 0 to {maximum} {unit}")))?;
    Ok(Duration::from_millis(count * millis_per_unit))
}

fn remove_fragment(text: &str) -> &str {
    text.split_once('#').map_or(text, |(before, _)| before)
}

fn decode(text: &str) -> Result<Cow<'_, str>> {
    let decoded = percent_decode_str(text).decode_utf8();
    decoded.map_err(|_| create_error("the SQLite URL is not UTF-8 once decoded; write a literal % as %25"))
}

fn create_error(message: &str) -> StoreError {
    StoreError::Misconfigured(message.to_owned())
}
