use crate::{
    RedisBus,
    connection::{Connection, RESPONSE_TIMEOUT},
    entry,
    error::{classify_error, is_command_denied, is_out_of_memory},
    keys::Keys,
    receipts::Receipts,
    scripts::{APPEND, TRIM_STREAM},
    settings::Settings,
};
use futures_util::future::{join_all, try_join_all};
use redis::{Arg, Cmd, Pipeline, RedisResult, ScriptInvocation, aio::MultiplexedConnection};
use sendoff_core::{BoxError, BusError, Envelope, hash_key, select_lane};
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

/// Redis buffers a transaction whole, and serves no other client while it runs.
const TRANSACTION_BYTES: usize = 4 << 20;
/// About what an entry takes beyond the envelope's text: field names, id, times and framing.
const ENTRY_OVERHEAD: usize = 256;
/// `XADD`, the key and `*`.
const XADD_PREFIX_LENGTH: usize = 3;

/// Sends each event to the partition of its key. No partition is written unless all have room.
pub(crate) async fn publish_events(bus: &RedisBus, events: &[Envelope]) -> Result<(), BusError> {
    let publishers = bus.partitions.iter().map(|partition| &partition.publisher);
    if events.is_empty() {
        // A health check sends an empty batch to learn whether the servers answer.
        bus.layout.verify().await?;
        if bus.partitions.len() > 1 {
            try_join_all(publishers.map(Publisher::check_server)).await?;
        }
        return Ok(());
    }
    let mut batches: Vec<_> = publishers.map(|publisher| (publisher, Batch::default())).collect();
    let mut outcome = Ok(());
    for (index, event) in events.iter().enumerate() {
        let partition_index = select_lane(hash_key(event.key(), event.event_id()), batches.len());
        let (publisher, batch) = &mut batches[usize::from(partition_index)];
        match publisher.build_command(event) {
            Ok(command) => batch.push(command, event),
            Err(source) => {
                outcome = Err(BusError::Refused { index, source });
                break;
            }
        }
    }
    batches.retain(|(_, batch)| batch.event_count > 0);
    let checks = try_join_all(batches.iter().map(|(publisher, batch)| publisher.prepare_append(batch.event_count)));
    tokio::try_join!(bus.layout.ensure_stored(), checks)?;
    // One failure cancels no other append, which could then reach Redis after the caller's retry.
    for result in join_all(batches.into_iter().map(|(publisher, batch)| publisher.append_batch(batch))).await {
        result?;
    }
    outcome
}

/// Appends to one partition.
pub(crate) struct Publisher {
    keys: Arc<Keys>,
    connection: Arc<Connection>,
    settings: Arc<Settings>,
    /// The server denied `MULTI` or `EXEC`, so entries are appended by a script, which costs it more CPU time.
    is_multi_denied: AtomicBool,
    pub(crate) receipts: Receipts,
}

/// One partition's share of a publish.
#[derive(Default)]
struct Batch {
    transactions: Vec<Transaction>,
    event_count: usize,
}

/// Entries that are added together or not at all. In a bare pipeline one could fail, say for lack of memory, and the
/// next succeed.
#[derive(Default)]
struct Transaction {
    commands: Pipeline,
    bytes: usize,
}

impl Publisher {
    pub(crate) fn new(connection: &Arc<Connection>, settings: &Arc<Settings>, keys: &Arc<Keys>) -> Self {
        Self {
            keys: Arc::clone(keys),
            connection: Arc::clone(connection),
            settings: Arc::clone(settings),
            is_multi_denied: AtomicBool::new(false),
            receipts: Receipts::default(),
        }
    }

    async fn check_server(&self) -> Result<(), BusError> {
        self.connection.query(redis::pipe().xlen(&self.keys.stream)).await.map_err(classify_error)
    }

    async fn prepare_append(&self, event_count: usize) -> Result<(), BusError> {
        // Concurrent, so that both share one round trip.
        tokio::try_join!(self.ensure_capacity(event_count), self.probe_multi(), self.probe_write())?;
        Ok(())
    }

    /// Runs an `XADD` that adds nothing. If one node of a cluster refuses writes, as at `maxmemory`, every retry of the
    /// publish would otherwise append to the other nodes again.
    async fn probe_write(&self) -> Result<(), BusError> {
        if !self.settings.topology.is_cluster() {
            return Ok(());
        }
        let mut command = redis::pipe();
        command.cmd("XADD").arg(self.keys.format_key("absent")).arg(&["NOMKSTREAM", "*", "field", "value"]);
        self.write_with_memory_retry(|| self.connection.query(&command)).await
    }

    async fn append_batch(&self, batch: Batch) -> Result<(), BusError> {
        for transaction in batch.transactions {
            self.commit_transaction(transaction).await?;
        }
        Ok(())
    }

    fn build_command(&self, event: &Envelope) -> Result<Cmd, BoxError> {
        let (size, limit) = (event.size(), self.settings.max_entry_bytes);
        // Redis answers an oversized argument by closing the connection, which would look like an outage for ever.
        if size > limit {
            return Err(format!("the event has {size} bytes, and `max_entry_bytes` in the Redis URL is {limit}").into());
        }
        let mut command = Cmd::with_capacity(27, self.keys.stream.len() + size + ENTRY_OVERHEAD);
        command.arg("XADD").arg(&self.keys.stream).arg("*");
        entry::encode(event, |name, value| {
            command.arg(name).arg(value);
        })?;
        Ok(command)
    }

    /// Accepts the whole batch if the stream is below `max_len`. Otherwise a batch above `max_len` could never be sent.
    async fn ensure_capacity(&self, event_count: usize) -> Result<(), BusError> {
        let max_length = self.settings.max_len as usize;
        let (length, blocking_group) = self.trim_stream(max_length.saturating_sub(event_count)).await?;
        if length < max_length {
            return Ok(());
        }
        let reason = match blocking_group {
            Some(group) => format!("the subscriber {group:?} has not acknowledged them; run or remove it"),
            None => "no subscriber exists yet; start one".to_owned(),
        };
        let stream = &self.keys.stream;
        Err(BusError::Full(format!("{stream} holds {length} entries and {reason}, or raise `max_len`")))
    }

    /// Runs an empty transaction. After a denied `MULTI`, Redis executes the `XADD`s that follow it although the call
    /// fails, so every retry would append them again. An ACL can change at any time, so each batch probes.
    async fn probe_multi(&self) -> Result<(), BusError> {
        if self.is_multi_denied.load(Relaxed) {
            return Ok(());
        }
        match self.connection.query(redis::pipe().cmd("MULTI").cmd("EXEC")).await {
            Err(error) if is_command_denied(&error) => self.is_multi_denied.store(true, Relaxed),
            outcome => outcome.map_err(classify_error)?,
        }
        Ok(())
    }

    async fn commit_transaction(&self, mut transaction: Transaction) -> Result<(), BusError> {
        // Allows for a network that carries a megabyte a second.
        let timeout = RESPONSE_TIMEOUT + Duration::from_micros(transaction.bytes as u64);
        let script = self.is_multi_denied.load(Relaxed).then(|| transaction.to_script(&self.keys.stream));
        let (script, commands) = (script.as_ref(), &*transaction.commands.atomic());
        let append = move |mut connection: MultiplexedConnection| async move {
            match script {
                Some(script) => script.invoke_async(&mut connection).await,
                None => commands.query_async(&mut connection).await,
            }
        };
        let (entry_ids, generation): (Vec<String>, _) =
            self.write_with_memory_retry(|| self.connection.send_request(timeout, append)).await?;
        if let Some(entry_id) = entry_ids.last() {
            self.receipts.record_entry(generation, entry_id).await;
        }
        Ok(())
    }

    /// Calls `write`. If Redis is at `maxmemory`, trims every acknowledged entry and calls it once more, because
    /// nothing else frees that memory while the stream is below `max_len`.
    pub(crate) async fn write_with_memory_retry<T, F>(&self, write: impl Fn() -> F) -> Result<T, BusError>
    where
        F: Future<Output = RedisResult<T>>,
    {
        match write().await {
            Err(error) if is_out_of_memory(&error) => {}
            outcome => return outcome.map_err(classify_error),
        }
        self.trim_stream(0).await?;
        write().await.map_err(classify_error)
    }

    async fn trim_stream(&self, target_length: usize) -> Result<(usize, Option<String>), BusError> {
        let (length, blocking_group): (_, Option<Vec<u8>>) = self
            .connection
            .run_script(TRIM_STREAM.key(&self.keys.stream).arg(target_length))
            .await
            .map_err(classify_error)?;
        Ok((length, blocking_group.map(String::from_utf8_lossy_owned)))
    }
}

impl Batch {
    fn push(&mut self, command: Cmd, event: &Envelope) {
        let transaction = match self.transactions.last_mut() {
            Some(last) if last.bytes < TRANSACTION_BYTES => last,
            _ => self.transactions.push_mut(Transaction::default()),
        };
        transaction.commands.add_command(command);
        transaction.bytes += event.size() + ENTRY_OVERHEAD;
        self.event_count += 1;
    }
}

impl Transaction {
    fn to_script(&self, stream: &str) -> ScriptInvocation<'static> {
        let mut script = APPEND.key(stream);
        for command in self.commands.cmd_iter() {
            let fields = command.args_iter().skip(XADD_PREFIX_LENGTH);
            script.arg(fields.len());
            for field in fields {
                if let Arg::Simple(bytes) = field {
                    script.arg(bytes);
                }
            }
        }
        script
    }
}
