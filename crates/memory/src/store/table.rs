use std::collections::HashMap;

/// A substitute for the application's own tables.
#[derive(Default)]
pub(super) struct Table {
    values: HashMap<String, String>,
    lists: HashMap<String, Vec<String>>,
}

/// What a transaction does to one key.
pub(super) enum Write {
    Put(String),
    Append(String),
    Delete,
}

impl Table {
    pub(super) fn get(&self, key: &str) -> Option<String> {
        self.values.get(key).cloned()
    }

    pub(super) fn list(&self, key: &str) -> Vec<String> {
        self.lists.get(key).cloned().unwrap_or_default()
    }

    pub(super) fn apply(&mut self, key: String, write: Write) {
        match write {
            Write::Put(value) => drop(self.values.insert(key, value)),
            Write::Append(value) => self.lists.entry(key).or_default().push(value),
            Write::Delete => {
                self.values.remove(&key);
                self.lists.remove(&key);
            }
        }
    }
}
