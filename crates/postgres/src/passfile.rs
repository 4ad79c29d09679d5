//! libpq's password file. The driver's reader logs a malformed line, which may hold a password.

use crate::{
    parameters::Parameters,
    url_config::{get_host_name, uses_unix_socket},
};
use sqlx::postgres::PgConnectOptions;
use std::{
    env, fs,
    path::{Path, PathBuf},
};

/// The password of the first matching line, in `passfile` or else in the default file.
pub(crate) fn find_password(parameters: &Parameters, options: &PgConnectOptions) -> Option<String> {
    let (port, user) = (options.get_port().to_string(), options.get_username());
    let database = options.get_database().unwrap_or(user);
    let host = options.get_socket().and_then(|directory| directory.to_str()).unwrap_or(get_host_name(options));
    let match_line = |line: &str| {
        let [line_host, line_port, line_database, line_user, password] = split_fields(line)?;
        let is_match = |pattern: &str, value: &str| pattern == "*" || pattern == value;
        let is_host = is_match(&line_host, host) || (uses_unix_socket(options) && line_host == "localhost");
        let is_account = is_match(&line_database, database) && is_match(&line_user, user);
        (is_host && is_match(&line_port, &port) && is_account).then_some(password)
    };
    let paths = [parameters.get("passfile").map(PathBuf::from), get_default_path(".pgpass", "pgpass.conf")];
    paths.iter().flatten().find_map(|path| read_private_file(path)?.lines().find_map(match_line))
}

/// Where libpq looks for one of the user's files.
pub(crate) fn get_default_path(unix_name: &str, windows_name: &str) -> Option<PathBuf> {
    if cfg!(windows) {
        return Some(Path::new(&env::var_os("APPDATA")?).join("postgresql").join(windows_name));
    }
    Some(env::home_dir()?.join(unix_name))
}

fn read_private_file(path: &Path) -> Option<String> {
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::mode(&fs::metadata(path).ok()?) & 0o077 != 0 {
        tracing::warn!("ignoring a PostgreSQL password file that has group or world access; set its mode to 0600");
        return None;
    }
    fs::read(path).ok().map(String::from_utf8_lossy_owned)
}

/// `None` for a line with too few fields. A comment's first field matches no host.
fn split_fields(line: &str) -> Option<[String; 5]> {
    let mut fields: [String; 5] = Default::default();
    let (mut characters, mut index) = (line.chars(), 0);
    while let Some(character) = characters.next() {
        match character {
            ':' if index < 4 => index += 1,
            '\\' => fields[index].push(characters.next().unwrap_or('\\')),
            _ => fields[index].push(character),
        }
    }
    (index == 4).then_some(fields)
}
