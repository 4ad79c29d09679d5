use crate::StoreError;
use async_trait::async_trait;
use std::collections::BTreeMap;

/// Small named values that all processes on a store share, such as the retention policy.
#[async_trait]
pub trait SettingStore: Send + Sync + 'static {
    /// The settings whose names start with `prefix`, taken literally. Its cost does not grow with other settings.
    async fn list_settings(&self, prefix: &str) -> Result<BTreeMap<String, String>, StoreError>;

    /// Sets `name` to `value` if it is now `expected`, and returns whether it did. `None` is an absent setting.
    async fn put_setting_if(&self, name: &str, expected: Option<&str>, value: Option<&str>)
    -> Result<bool, StoreError>;

    /// One setting.
    async fn get_setting(&self, name: &str) -> Result<Option<String>, StoreError> {
        Ok(self.list_settings(name).await?.remove(name))
    }

    /// Creates or replaces a setting, or deletes it if `value` is `None`. Of two racing calls, either may win.
    async fn put_setting(&self, name: &str, value: Option<&str>) -> Result<(), StoreError> {
        while !self.put_setting_if(name, self.get_setting(name).await?.as_deref(), value).await? {}
        Ok(())
    }

    /// The settings with these names. Absent ones are left out. Override it to read them in one round trip.
    async fn get_settings(&self, names: &[String]) -> Result<BTreeMap<String, String>, StoreError> {
        let mut settings = BTreeMap::new();
        for name in names {
            settings.extend(self.get_setting(name).await?.map(|value| (name.clone(), value)));
        }
        Ok(settings)
    }

    /// [`put_setting_if`](Self::put_setting_if) for each of `writes`, with their results in the same order. Override it
    /// to make one commit.
    ///
    /// Each write succeeds or fails alone, and writes of one name apply in order. Concurrent calls may name settings in
    /// any order. After an error, any of the writes may have been made.
    async fn put_settings_if(&self, writes: &[SettingWrite]) -> Result<Vec<bool>, StoreError> {
        let mut results = Vec::with_capacity(writes.len());
        for SettingWrite { name, expected, value } in writes {
            results.push(self.put_setting_if(name, expected.as_deref(), value.as_deref()).await?);
        }
        Ok(results)
    }
}

/// One compare-and-set of [`SettingStore::put_settings_if`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SettingWrite {
    /// The setting.
    pub name: String,
    /// The value that it must have; `None` if it must be absent.
    pub expected: Option<String>,
    /// The new value; `None` deletes it.
    pub value: Option<String>,
}

impl SettingWrite {
    /// A write with copies of these strings.
    pub fn new(name: &str, expected: Option<&str>, value: Option<&str>) -> Self {
        Self { name: name.to_owned(), expected: expected.map(str::to_owned), value: value.map(str::to_owned) }
    }
}
