//! The expansion for an enum whose variants each hold a payload type.

use crate::attributes::FieldAttributes;
use proc_macro2::TokenStream;
use quote::quote;
use syn::{DataEnum, DeriveInput, Error, Fields, Path, Result, Type, Variant};

pub fn expand_enum(input: &DeriveInput, data: &DataEnum, crate_path: &Path) -> Result<TokenStream> {
    let name = &input.ident;
    FieldAttributes::parse(&input.data)?;
    if data.variants.is_empty() || !input.generics.params.is_empty() {
        return Err(Error::new_spanned(name, "an enum of payloads must have a variant, and no generic parameters"));
    }
    let variants: Vec<_> = data.variants.iter().map(|variant| &variant.ident).collect();
    let types = data.variants.iter().map(get_payload_type).collect::<Result<Vec<_>>>()?;
    let duplicate_message = format!("two variants of `{name}` have the same event type");
    let result = quote!(::core::result::Result);
    let expand_into_envelope = |self_type: TokenStream, borrow: TokenStream| {
        quote! {
            // The bounds are higher-ranked so that they are checked at the call: a consumer need not derive `Serialize`.
            #[automatically_derived]
            impl #crate_path::IntoEnvelope for #self_type
            where
                #(for<'__payload> #types: #crate_path::__derive::Serialize,)*
            {
                fn into_envelope(self) -> #result<#crate_path::Envelope, #crate_path::InvalidInput> {
                    match #borrow self {
                        #(#name::#variants(payload) => #crate_path::Envelope::of(payload).build(),)*
                    }
                }
            }
        }
    };
    let by_value = expand_into_envelope(quote!(#name), quote!(&));
    let by_reference = expand_into_envelope(quote!(&#name), quote!());
    Ok(quote! {
        #[automatically_derived]
        impl #crate_path::FromEnvelope for #name {
            const EVENT_TYPES: &'static [&'static str] = &[#(<#types as #crate_path::Payload>::EVENT_TYPE),*];

            fn from_envelope(event: &#crate_path::Envelope) -> #result<Self, #crate_path::PayloadError> {
                #(if event.event_type() == <#types as #crate_path::Payload>::EVENT_TYPE {
                    return event.parse_payload().map(Self::#variants);
                })*
                #result::Err(#crate_path::PayloadError::UnknownType {
                    expected: <Self as #crate_path::FromEnvelope>::EVENT_TYPES,
                    found: ::std::string::String::from(event.event_type()),
                })
            }
        }

        const _: () = ::core::assert!(
            #crate_path::__derive::are_distinct(<#name as #crate_path::FromEnvelope>::EVENT_TYPES),
            #duplicate_message,
        );

        #by_value
        #by_reference
    })
}

fn get_payload_type(variant: &Variant) -> Result<&Type> {
    match &variant.fields {
        Fields::Unnamed(fields) if fields.unnamed.len() == 1 => Ok(&fields.unnamed[0].ty),
        _ => Err(Error::new_spanned(
            variant,
            "expected a variant that holds one payload type, such as `Placed(OrderPlaced)`; \
             if the enum is itself one payload, give it `#[payload(event_type = \"...\")]`",
        )),
    }
}
