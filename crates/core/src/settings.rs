use crate::{Store, StoreError};
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;

/// Decodes the JSON settings whose names start with `prefix`, keyed by the rest of the name.
///
/// Fails with [`StoreError::Corrupt`] if any of them is not a `T`.
pub async fn list_json_settings<T: DeserializeOwned>(
    store: &dyn Store,
    prefix: &str,
) -> Result<BTreeMap<String, T>, StoreError> {
    let mut values = BTreeMap::new();
    for (name, json) in store.list_settings(prefix).await? {
        values.insert(name.trim_prefix(prefix).to_owned(), decode_setting(&name, &json)?);
    }
    Ok(values)
}

pub(crate) fn decode_setting<T: DeserializeOwned>(name: &str, json: &str) -> Result<T, StoreError> {
    serde_json::from_str(json)
        .map_err(|error| StoreError::Corrupt(format!("the setting {name:?} is invalid: {error}").into()))
}
