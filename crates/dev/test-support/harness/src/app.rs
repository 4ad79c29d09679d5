use crate::get_labels;
use anyhow::Result;
use sendoff::{
    Sendoff, SendoffBuilder, Start, TypeFilter,
    memory::MemoryBus,
    ports::{BusOrder, EventBus, Limit, Subscription},
};
use std::{ops::Deref, sync::Arc, time::Duration};

/// A handle with an in-process bus, and a subscription that receives everything sent to that bus.
pub struct App {
    sendoff: Sendoff,
    /// The handle's bus.
    pub bus: MemoryBus,
    tap: Box<dyn Subscription>,
}

impl App {
    /// Builds the handle with `bus`.
    pub async fn new(builder: SendoffBuilder, bus: MemoryBus) -> Result<Self> {
        let tap = bus.subscribe(&"tap".parse()?, &TypeFilter::all(), Start::Now, BusOrder::PerKey).await?;
        Ok(Self { sendoff: builder.bus(Arc::new(bus.clone())).build()?, bus, tap })
    }

    /// The labels of the events that were sent to the bus since the last call.
    pub async fn take_sent(&self) -> Result<Vec<String>> {
        Ok(get_labels(
            self.tap
                .receive(Limit { count: usize::MAX, bytes: usize::MAX }, Duration::ZERO)
                .await?
                .iter()
                .map(|message| &message.event),
        ))
    }
}

impl Deref for App {
    type Target = Sendoff;

    fn deref(&self) -> &Sendoff {
        &self.sendoff
    }
}
