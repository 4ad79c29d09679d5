//! `#[derive(Payload)]`. Applications depend on the `sendoff` crate, which re-exports and documents it.

mod attributes;
mod payload;
mod payload_enum;

use attributes::TypeAttributes;
use proc_macro2::TokenStream;
use syn::{Data, DeriveInput, Error, Result};

/// On an enum with no `event_type`, each variant holds one payload type, and the enum stands for any of them.
#[proc_macro_derive(Payload, attributes(payload))]
pub fn derive_payload(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    syn::parse(input).and_then(|input| expand_derive(&input)).unwrap_or_else(Error::into_compile_error).into()
}

fn expand_derive(input: &DeriveInput) -> Result<TokenStream> {
    let attributes = TypeAttributes::parse(&input.attrs)?;
    match (&attributes.event_type, &input.data) {
        (Some(event_type), _) => payload::expand_payload(input, event_type, &attributes),
        (None, Data::Enum(data)) if attributes.version.is_none() && attributes.upgrades.is_none() => {
            payload_enum::expand_enum(input, data, &attributes.crate_path)
        }
        (None, _) => Err(Error::new_spanned(&input.ident, r#"missing `#[payload(event_type = "order.placed")]`"#)),
    }
}
