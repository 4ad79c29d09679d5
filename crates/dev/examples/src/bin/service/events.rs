//! The events. Those of one invoice have one key, so they are handled in order.

use sendoff::Payload;
use serde::{Deserialize, Serialize};

#[derive(Payload, Serialize, Deserialize)]
#[payload(event_type = "invoice.issued")]
pub struct InvoiceIssued {
    #[payload(tenant)]
    pub tenant: String,
    #[payload(key)]
    pub invoice: i64,
    pub cents: i64,
}

#[derive(Payload, Serialize, Deserialize)]
#[payload(event_type = "invoice.paid")]
pub struct InvoicePaid {
    #[payload(tenant)]
    pub tenant: String,
    #[payload(key)]
    pub invoice: i64,
    pub cents: i64,
}

#[derive(Payload)]
pub enum InvoiceEvent {
    Issued(InvoiceIssued),
    Paid(InvoicePaid),
}
