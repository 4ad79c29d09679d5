//! Classifies Redis's errors by their text, because scripts and transactions wrap the code in another.

use redis::{ErrorKind, RedisError};
use sendoff_core::BusError;

const WRONG_PASSWORD: &str = "Redis refused the user name or password; correct them in the URL. A sentinel takes \
    those in `sentinel_user` and `sentinel_password`";
const NO_PERMISSION: &str = "the Redis user lacks a permission; it needs every key that starts with the value of \
    `stream`, and the ACL rules `+@stream +evalsha +script|load +select +time +exists +del +set +expire +pexpire +hset \
    +hget +hmget +hdel +hrandfield +sadd +smembers +zadd +zrem +zrange`. A cluster also needs `+cluster|slots`, and Sentinel `+role`";
const CLUSTER: &str = "the server is a node of a Redis Cluster; add `cluster=true` to the URL";
const WRONG_TYPE: &str = "a Redis key of the bus holds something else; set another `stream` in the URL, or the \
    `partitions` that this one was created with";
const UNKNOWN_COMMAND: &str = "the server lacks a command of Redis 6.2; upgrade it, or undo `rename-command`. If it \
    is a sentinel, add `sentinel=NAME` to the URL";

/// A substring of the error, and the fix. None of these errors is transient.
const CONFIGURATION_ERRORS: [(&str, &str); 15] = [
    ("NOAUTH", WRONG_PASSWORD),
    ("WRONGPASS", WRONG_PASSWORD),
    ("NOPERM", NO_PERMISSION),
    // The driver drops the code when `SELECT` is refused during the handshake.
    ("no permissions to run", NO_PERMISSION),
    // Inside a script a refusal has no code of its own, and its words changed with Redis 7.2.
    ("user executing the script", NO_PERMISSION),
    ("ACL failure in script", NO_PERMISSION),
    ("wrong kind of value", WRONG_TYPE),
    ("DB index is out of range", "Redis has no database with the number in the URL"),
    ("invalid peer certificate", "Redis's certificate is not trusted for this host; check the URL, or set `ca_file`"),
    ("CertificateRequired", "Redis requires a client certificate, which is not supported; set `tls-auth-clients no`"),
    // Never returned verbatim: this reply quotes the arguments, which may be a password or a payload.
    ("unknown command", UNKNOWN_COMMAND),
    ("hash to the same slot", CLUSTER),
    ("cluster support disabled", "the server is not a node of a Redis Cluster; remove `cluster` from the URL"),
    ("not allowed in cluster mode", "this Redis Cluster has only database 0; remove the number from the URL"),
    (
        "not point to a sentinel",
        "the server is not a sentinel; give a sentinel's address, or remove `sentinel` from the URL",
    ),
];

pub(crate) fn classify_error(error: RedisError) -> BusError {
    // The driver respells the codes that it knows.
    let text = error.to_string().to_lowercase();
    let fix = match CONFIGURATION_ERRORS.iter().find(|(pattern, _)| text.contains(&pattern.to_lowercase())) {
        Some(&(_, fix)) => fix,
        None if error.kind() == ErrorKind::AuthenticationFailed => WRONG_PASSWORD,
        None if is_redirection(&error) => CLUSTER,
        None => return BusError::Unavailable(error.into()),
    };
    BusError::Misconfigured(fix.to_owned())
}

/// Whether an ACL or `rename-command` made the server reject a command.
pub(crate) fn is_command_denied(error: &RedisError) -> bool {
    let text = error.to_string().to_lowercase();
    text.contains("noperm") || text.contains("unknown command")
}

pub(crate) fn is_out_of_memory(error: &RedisError) -> bool {
    error.to_string().contains("not allowed when used memory")
}

pub(crate) fn is_missing_group(error: &RedisError) -> bool {
    error.to_string().contains("NOGROUP")
}

pub(crate) fn is_wrong_type(error: &RedisError) -> bool {
    error.to_string().contains("wrong kind of value")
}

/// Whether a node of a cluster does not serve the request's keys, for now or any longer.
pub(crate) fn is_redirection(error: &RedisError) -> bool {
    let is_redirection_code = |code: &str| matches!(code, "MOVED" | "ASK" | "TRYAGAIN" | "CLUSTERDOWN");
    let server_errors = error.clone().into_server_errors().unwrap_or_default();
    server_errors.iter().any(|(_, error)| is_redirection_code(error.code()))
        || ["non local key", "while the cluster is down"].iter().any(|text| error.to_string().contains(text))
}
