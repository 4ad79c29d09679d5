use crate::StoreError;

/// The format of a database's schema, and the oldest code that may use it.
///
/// Code is identified by the newest format that it knows. A migration that only adds to the schema leaves
/// `oldest_supported` as it was, so that replicas of the previous release keep working during a rolling deploy.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct SchemaVersion {
    /// The last migration applied; 0 if the database has none of sendoff's tables.
    pub format: u32,
    /// Code that knows at least this format may use the schema.
    pub oldest_supported: u32,
}

impl SchemaVersion {
    /// Fails with [`StoreError::SchemaAhead`] if the schema no longer supports code that knows `code_format`.
    pub fn require_supported(self, code_format: u32) -> Result<(), StoreError> {
        if code_format < self.oldest_supported {
            return Err(StoreError::SchemaAhead { found: self.format, known: code_format });
        }
        Ok(())
    }

    /// [`require_supported`](Self::require_supported), and fails with [`StoreError::SchemaBehind`] if a migration up
    /// to `code_format` is missing.
    pub fn require_usable(self, code_format: u32) -> Result<(), StoreError> {
        if self.format < code_format {
            return Err(StoreError::SchemaBehind { found: self.format, required: code_format, schema: None });
        }
        self.require_supported(code_format)
    }
}
