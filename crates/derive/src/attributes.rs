//! Parses the `#[payload(...)]` attributes.

use syn::{Attribute, Data, Error, Expr, LitInt, LitStr, Member, Path, Result, Token, Type, meta::ParseNestedMeta};

pub struct TypeAttributes {
    pub event_type: Option<Expr>,
    pub version: Option<u32>,
    pub upgrades: Option<Expr>,
    pub crate_path: Path,
}

#[derive(Default)]
pub struct FieldAttributes {
    pub key: Option<FormattedField>,
    pub tenant: Option<FormattedField>,
}

/// A field whose `Display` output goes into the envelope.
pub struct FormattedField {
    pub member: Member,
    pub format: LitStr,
    pub is_optional: bool,
}

impl TypeAttributes {
    pub fn parse(attributes: &[Attribute]) -> Result<Self> {
        let (mut event_type, mut version, mut upgrades, mut crate_path) = (None, None, None, None);
        visit_options(attributes, |name, option| match name {
            "event_type" => set_once(&mut event_type, option.value()?.parse()?, option),
            "version" => set_once(&mut version, parse_version(&option.value()?.parse()?)?, option),
            "upgrades" => set_once(&mut upgrades, option.value()?.parse()?, option),
            "crate" => set_once(&mut crate_path, option.value()?.parse()?, option),
            _ => Err(option.error("expected `event_type`, `version`, `upgrades` or `crate`")),
        })?;
        let crate_path = crate_path.unwrap_or_else(|| syn::parse_quote!(::sendoff));
        Ok(Self { event_type, version, upgrades, crate_path })
    }
}

impl FieldAttributes {
    pub fn parse(data: &Data) -> Result<Self> {
        let mut parsed = Self::default();
        let fields = match data {
            Data::Struct(data) => &data.fields,
            Data::Enum(data) => {
                for variant in &data.variants {
                    for attributes in variant.fields.iter().map(|field| &field.attrs).chain([&variant.attrs]) {
                        visit_options(attributes, |_, option| {
                            Err(option.error("a variant takes no `payload` attribute; put it on the variant's struct"))
                        })?;
                    }
                }
                return Ok(parsed);
            }
            Data::Union(data) => return Err(Error::new_spanned(data.union_token, "expected a struct or an enum")),
        };
        for (field, member) in fields.iter().zip(fields.members()) {
            visit_options(&field.attrs, |name, option| {
                let target = match name {
                    "key" => &mut parsed.key,
                    "tenant" => &mut parsed.tenant,
                    _ => return Err(option.error("expected `key` or `tenant`")),
                };
                let has_format = option.input.peek(Token![=]);
                let format = if has_format { option.value()?.parse()? } else { syn::parse_quote!("{}") };
                let field = FormattedField { member: member.clone(), format, is_optional: is_option(&field.ty) };
                set_once(target, field, option)
            })?;
        }
        Ok(parsed)
    }
}

/// Calls `visit` with the name of each option in `#[payload(name = value, name)]`.
fn visit_options(attributes: &[Attribute], mut visit: impl FnMut(&str, &ParseNestedMeta) -> Result<()>) -> Result<()> {
    for attribute in attributes.iter().filter(|attribute| attribute.path().is_ident("payload")) {
        attribute.parse_nested_meta(|option| visit(&option.path.require_ident()?.to_string(), &option))?;
    }
    Ok(())
}

fn set_once<T>(target: &mut Option<T>, value: T, option: &ParseNestedMeta) -> Result<()> {
    match target.replace(value) {
        Some(_) => Err(option.error(format!("duplicate `{}`", option.path.require_ident()?))),
        None => Ok(()),
    }
}

fn parse_version(literal: &LitInt) -> Result<u32> {
    let version = literal.base10_parse::<i32>().ok().filter(|&version| version > 0);
    version.map(i32::cast_unsigned).ok_or_else(|| Error::new_spanned(literal, "`version` must be from 1 to 2147483647"))
}

fn is_option(field_type: &Type) -> bool {
    match field_type {
        Type::Path(path) => path.path.segments.last().is_some_and(|segment| segment.ident == "Option"),
        // A `$field_type:ty` of a declarative macro.
        Type::Group(group) => is_option(&group.elem),
        _ => false,
    }
}
