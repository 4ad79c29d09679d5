//! The expansion for a type that is the payload of one event type.

use crate::attributes::{FieldAttributes, FormattedField, TypeAttributes};
use proc_macro2::TokenStream;
use quote::quote;
use syn::{DeriveInput, Expr, Result, parse_quote};

pub fn expand_payload(input: &DeriveInput, event_type: &Expr, attributes: &TypeAttributes) -> Result<TokenStream> {
    let TypeAttributes { version, upgrades, crate_path, .. } = attributes;
    let fields = FieldAttributes::parse(&input.data)?;
    let version = version.map(|version| quote!(const SCHEMA_VERSION: u32 = #version;));
    let upgrades = upgrades.as_ref().map(|upgrades| quote!(fn upgrades() -> #crate_path::Upgrades { (#upgrades)() }));
    let key = fields.key.map(|field| expand_getter(quote!(key), &field));
    let tenant = fields.tenant.map(|field| expand_getter(quote!(tenant_id), &field));

    let name = &input.ident;
    let (impl_generics, type_generics, where_clause) = input.generics.split_for_impl();
    // The bound is higher-ranked so that it is checked at the call: a consumer need not derive `Serialize`.
    let mut generics = input.generics.clone();
    let is_serializable = parse_quote!(for<'__payload> #name #type_generics: #crate_path::__derive::Serialize);
    generics.make_where_clause().predicates.push(is_serializable);
    let serializable_clause = &generics.where_clause;
    Ok(quote! {
        #[automatically_derived]
        impl #impl_generics #crate_path::Payload for #name #type_generics #where_clause {
            const EVENT_TYPE: &'static str = #event_type;
            #version
            #upgrades
            #key
            #tenant
        }

        #[automatically_derived]
        impl #impl_generics #crate_path::IntoEnvelope for &#name #type_generics #serializable_clause {
            fn into_envelope(self) -> ::core::result::Result<#crate_path::Envelope, #crate_path::InvalidInput> {
                #crate_path::Envelope::of(self).build()
            }
        }
    })
}

fn expand_getter(name: TokenStream, FormattedField { member, format, is_optional }: &FormattedField) -> TokenStream {
    let value =
        if *is_optional { quote!(self.#member.as_ref()) } else { quote!(::core::option::Option::Some(&self.#member)) };
    quote! {
        fn #name(&self) -> ::core::option::Option<::std::string::String> {
            #value.map(|value| ::std::format!(#format, value))
        }
    }
}
