use crate::{connection::Connection, keys::Keys, publish::Publisher, settings::Settings};
use std::sync::Arc;

/// One stream of the bus. Each has its own connection, because on a cluster each can fail over alone.
pub(crate) struct Partition {
    pub(crate) keys: Arc<Keys>,
    pub(crate) connection: Arc<Connection>,
    pub(crate) publisher: Publisher,
}

impl Partition {
    pub(crate) fn new(settings: &Arc<Settings>, index: usize) -> Self {
        let keys = Arc::new(Keys::new(settings, index));
        let connection = Arc::new(Connection::new(&settings.topology, &keys.stream));
        let publisher = Publisher::new(&connection, settings, &keys);
        Self { keys, connection, publisher }
    }
}
