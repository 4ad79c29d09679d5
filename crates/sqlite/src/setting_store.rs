use crate::{
    SqliteStore,
    error::Result,
    sql::{ConnectionExt, to_json_array},
};
use async_trait::async_trait;
use rusqlite::Connection;
use sendoff_core::{SettingStore, SettingWrite, StoreError};
use std::collections::BTreeMap;

/// Text is compared by its bytes, and UTF-8 has no byte 0xFF, so the range holds exactly the names with the prefix.
const SELECT_BY_PREFIX: &str = "SELECT name, value FROM sendoff_settings WHERE name >= ?1 AND name < ?1 || x'FF'";

const SELECT_BY_NAMES: &str = "SELECT name, value FROM sendoff_settings WHERE name IN (SELECT value FROM json_each(?))";

#[async_trait]
impl SettingStore for SqliteStore {
    async fn list_settings(&self, prefix: &str) -> Result<BTreeMap<String, String>, StoreError> {
        self.select_settings(SELECT_BY_PREFIX, prefix.to_owned()).await
    }

    async fn get_settings(&self, names: &[String]) -> Result<BTreeMap<String, String>, StoreError> {
        self.select_settings(SELECT_BY_NAMES, to_json_array(names.iter().map(String::as_str))).await
    }

    async fn put_setting_if(
        &self,
        name: &str,
        expected: Option<&str>,
        value: Option<&str>,
    ) -> Result<bool, StoreError> {
        Ok(self.put_settings_if(&[SettingWrite::new(name, expected, value)]).await? == [true])
    }

    async fn put_settings_if(&self, writes: &[SettingWrite]) -> Result<Vec<bool>, StoreError> {
        let writes = writes.to_vec();
        self.writer
            .write(move |connection, _| writes.iter().map(|write| write_setting(connection, write)).collect())
            .await
    }
}

impl SqliteStore {
    async fn select_settings(
        &self,
        sql: &'static str,
        parameter: String,
    ) -> Result<BTreeMap<String, String>, StoreError> {
        let settings =
            self.readers.read(move |connection| connection.query_all(sql, [parameter], |row| Ok(row.try_into()?)));
        Ok(settings.await?.into_iter().collect())
    }
}

fn write_setting(connection: &Connection, SettingWrite { name, expected, value }: &SettingWrite) -> Result<bool> {
    if connection.query_value("SELECT value FROM sendoff_settings WHERE name = ?", [name])? != *expected {
        return Ok(false);
    }
    match value {
        Some(value) => connection.execute_cached("REPLACE INTO sendoff_settings VALUES (?, ?)", [name, value])?,
        None => connection.execute_cached("DELETE FROM sendoff_settings WHERE name = ?", [name])?,
    };
    Ok(true)
}
