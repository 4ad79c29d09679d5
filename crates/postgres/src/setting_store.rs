use crate::{
    PostgresStore,
    database::Query,
    values::{map_to_vec, replace_nul},
};
use async_trait::async_trait;
use sendoff_core::{SettingStore, SettingWrite, StoreError};
use std::collections::BTreeMap;

/// A generic plan uses no index for `^@` or `like`. With the collation "C", the names with a prefix are those from it up
/// to the first one without it.
const SELECT_BY_PREFIX: &str = "
    select name, value from sendoff.setting
    where name >= $1 and name <= coalesce((select min(name) from sendoff.setting where name > $1 and not name ^@ $1),
                                          (select max(name) from sendoff.setting))
      and name ^@ $1";

#[async_trait]
impl SettingStore for PostgresStore {
    async fn list_settings(&self, prefix: &str) -> Result<BTreeMap<String, String>, StoreError> {
        self.fetch_settings(self.database.build_query(SELECT_BY_PREFIX).bind(replace_nul(prefix))).await
    }

    async fn get_setting(&self, name: &str) -> Result<Option<String>, StoreError> {
        let query = self.database.build_query("select (select value from sendoff.setting where name = $1)");
        self.database.fetch_value(query.bind(replace_nul(name))).await
    }

    async fn get_settings(&self, names: &[String]) -> Result<BTreeMap<String, String>, StoreError> {
        let query = self.database.build_query("select name, value from sendoff.setting where name = any ($1)");
        self.fetch_settings(query.bind(map_to_vec(names, |name| replace_nul(name)))).await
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
        let query = (self.database.build_query("select sendoff.put_settings_if($1, $2, $3)"))
            .bind(map_to_vec(writes, |write| replace_nul(&write.name)))
            .bind(map_to_vec(writes, |write| write.expected.as_deref().map(replace_nul)))
            .bind(map_to_vec(writes, |write| write.value.as_deref().map(replace_nul)));
        self.database.fetch_value(query).await
    }
}

impl PostgresStore {
    async fn fetch_settings(&self, query: Query) -> Result<BTreeMap<String, String>, StoreError> {
        let settings = self.database.fetch_all(query, |columns| Ok((columns.get()?, columns.get()?))).await?;
        Ok(settings.into_iter().collect())
    }
}
